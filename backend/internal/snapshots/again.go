package snapshots

import (
	"slices"

	"rekindle/cache"
)

// Again lists where to take snapshots while a prompt is computed anew, in order: where its old KV has
// lasting ones, at the latest of the others, and at its end.
func Again(o cache.Outdated) (places []Place) {
	lasting := o.Lasting
	if o.Pin != "" && len(o.Lasting)+len(o.Passing) == 0 && len(o.Tokens) >= OpeningTail+MinGap { // the old KV needed none
		lasting = []int{len(o.Tokens) - OpeningTail}
	}
	all := slices.Concat(lasting, o.Passing[max(len(o.Passing)-keepLatest, 0):], []int{len(o.Tokens)})
	for _, at := range slices.Compact(slices.Sorted(slices.Values(all))) {
		places = append(places, Place{at, slices.Contains(lasting, at)})
	}
	return places
}
