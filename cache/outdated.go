package cache

import (
	"cmp"
	"slices"
	"time"

	"rekindle/cache/internal/blocks"
	"rekindle/cache/internal/origin"
)

const (
	// A conversation that has been idle for this long is not computed again.
	outdatedHorizon = 7 * 24 * time.Hour
	// These bound what one look reads: a conversation has several heads.
	maxOutdated, maxOutdatedHeads = 128, 1024
	// A prompt that nobody has continued ranks as if it had been idle for so many times as long.
	openingPenalty = 4
	// leastOutdated is the fewest tokens that are worth the work.
	leastOutdated = DefaultBlockTokens
)

// Outdated is a prompt whose token ids a model can compute, but whose stored KV it cannot use.
type Outdated struct {
	Tenant, Salt string
	Tokens       []int32 // up to its first image
	// The places at which the old KV has snapshots, in order, by whether they are thinned in time.
	Lasting, Passing []int
	Pin              string // its name; "" for a conversation
	Changes          string // why the old KV does not fit

	old       Chain // without the variant of passing snapshots
	used      time.Time
	owner     string
	continued bool
	scan      *outdatedScan
}

// outdatedScan is one look at what the store has for a model's predecessors.
type outdatedScan struct {
	store   *Store
	now     Model
	earlier []Model
	usable  func(Namespace) bool
	purges  origin.Purges
}

// Outdated lists what now should compute again: the pins, and then the conversations, the likeliest first.
// usable says whether a namespace holds prompts that were computed with the model alone, without a request's adapter.
func (s *Store) Outdated(now Model, usable func(Namespace) bool) []Outdated {
	scan := &outdatedScan{store: s, now: now, usable: usable, purges: s.origins.Purges(), earlier: s.EarlierModels(now)}
	if len(scan.earlier) == 0 {
		return nil
	}
	record := s.recomputed(now)
	pins := scan.pins(record.Purged)
	conversations := slices.DeleteFunc(scan.withinRoom(byLikelihood(scan.conversations(pins))), func(o Outdated) bool {
		return o.used.Before(record.Purged) || slices.Contains(record.Done, o.stamp()) || len(o.storedNow()) > 0
	})
	all := append(pins, conversations...)
	for i := range all {
		all[i].findSnapshots()
	}
	return all
}

// AsText ends a chain before its first image. Negative tokens stand for those, and the store does not have the files.
func AsText(c Chain) Chain {
	if image := slices.IndexFunc(c.Tokens, func(token int32) bool { return token < 0 }); image >= 0 {
		c.Tokens = c.Tokens[:image]
	}
	return c
}

// modelOf is the earlier model that has prompts in a namespace, or nil.
func (scan *outdatedScan) modelOf(ns Namespace) *Model {
	at := slices.IndexFunc(scan.earlier, func(m Model) bool { return slices.Contains(m.StoredUnder(), ns.Fingerprint) })
	if at < 0 || !scan.usable(ns.WithoutTurns()) {
		return nil
	}
	return &scan.earlier[at]
}

func (scan *outdatedScan) outdated(c Chain) Outdated {
	c.Namespace = c.Namespace.WithoutTurns()
	plain, _ := c.Namespace.SplitVariant()
	return Outdated{Tenant: plain.Tenant, Salt: plain.Salt, Tokens: AsText(c).Tokens, Changes: scan.modelOf(c.Namespace).Changes(scan.now), old: c, scan: scan}
}

// shares counts the leading tokens whose KV the two would share.
func (o Outdated) shares(other Outdated) int {
	if o.Tenant != other.Tenant || o.Salt != other.Salt {
		return 0
	}
	return SharedTokens(o.Tokens, other.Tokens)
}

func (o Outdated) contains(other Outdated) bool { return o.shares(other) == len(other.Tokens) }

// pins gives one entry for each pinned prompt, though a pin has a chain for each rank.
func (scan *outdatedScan) pins(madeAfter time.Time) (found []Outdated) {
	for _, pin := range scan.store.budget.Pins() {
		for _, c := range pin.Chains {
			if scan.modelOf(c.Namespace) == nil || pin.Created.Before(madeAfter) {
				continue
			}
			o := scan.outdated(c.Chain)
			o.Pin, o.Lasting = pin.Name, c.Snapshots
			if len(o.Tokens) > 0 && !slices.ContainsFunc(found, func(other Outdated) bool {
				return other.Pin == o.Pin && slices.Equal(other.Tokens, o.Tokens) && other.contains(o)
			}) {
				found = append(found, o)
			}
		}
	}
	return found
}

// conversations gives the latest chain of each, the one used last first.
func (scan *outdatedScan) conversations(pins []Outdated) (found []Outdated) {
	s := scan.store
	var made []period
	for _, m := range scan.earlier {
		made = append(made, s.recomputed(m).Worked...)
	}
	// What was only recomputed has had no request since. To take it for fresh would keep it through every upgrade.
	heads := slices.DeleteFunc(s.blocks.Heads(func(ns Namespace) bool { return scan.modelOf(ns) != nil }), func(h blocks.Head) bool {
		return time.Since(h.Used) > outdatedHorizon || slices.ContainsFunc(made, func(p period) bool { return p.has(h.Used) })
	})
	for _, h := range heads[:min(len(heads), maxOutdatedHeads)] {
		o := scan.outdated(Chain{Namespace: h.Namespace, BlockTokens: h.BlockTokens, Tokens: s.blocks.TokensEndingAt(h.Namespace, h.Key)})
		if slices.ContainsFunc(pins, func(pin Outdated) bool { return len(o.Tokens)-pin.shares(o) < leastOutdated }) || len(o.Tokens) < leastOutdated {
			continue
		}
		o.used = h.Used
		o.owner, o.continued = s.origins.Owner(origin.MarkOf(o.old))
		// A snapshot on the way may have been used after the conversation's end.
		if at := slices.IndexFunc(found, o.contains); at >= 0 && len(o.Tokens) > len(found[at].Tokens) {
			o.used = found[at].used
			found[at] = o
		} else if len(found) < maxOutdated && !slices.ContainsFunc(found, o.isLeftBehindBy) {
			found = append(found, o)
		}
	}
	return found
}

// isLeftBehindBy reports whether o is an earlier turn or an abandoned branch of the later one.
func (o Outdated) isLeftBehindBy(later Outdated) bool {
	if o.owner != "" && later.owner != "" {
		return o.owner == later.owner || later.contains(o)
	}
	return 10*o.shares(later) >= 9*len(o.Tokens)
}

// byLikelihood puts each tenant's likeliest before any tenant's second.
func byLikelihood(found []Outdated) (sorted []Outdated) {
	now := time.Now()
	idle := func(o Outdated) time.Duration {
		if o.continued {
			return now.Sub(o.used)
		}
		return openingPenalty * now.Sub(o.used)
	}
	slices.SortStableFunc(found, func(a, b Outdated) int { return cmp.Compare(idle(a), idle(b)) })
	for len(found) > 0 {
		served := map[string]bool{}
		found = slices.DeleteFunc(found, func(o Outdated) bool {
			if served[o.Tenant] {
				return false
			}
			served[o.Tenant], sorted = true, append(sorted, o)
			return true
		})
	}
	return sorted
}

// withinRoom stops at half of the store and of each quota, where the less likely would begin to evict the likelier.
func (scan *outdatedScan) withinRoom(sorted []Outdated) (kept []Outdated) {
	s, byTenant := scan.store, map[string]int64{}
	usage, limit, total := s.Usage(), s.blocks.File.Limit(), int64(0)
	for _, o := range sorted {
		shared := 0
		for _, other := range kept {
			shared = max(shared, o.shares(other))
		}
		bytes := matchOf(s.blocks.Match(o.old)).From(shared / o.old.BlockTokens).Bytes()
		for _, c := range o.old.WithTurns() {
			bytes += matchOf(s.blocks.MatchSnapshot(c)).Bytes()
		}
		quota := cmp.Or(usage[o.Tenant].Quota, limit)
		if byTenant[o.Tenant] == 0 && total <= limit/2 || total+bytes <= limit/2 && byTenant[o.Tenant]+bytes <= quota/2 {
			kept, total = append(kept, o), total+bytes
			byTenant[o.Tenant] += bytes
		}
	}
	return kept
}

// findSnapshots keeps the places that a pin has noted, since its old KV may have gone.
func (o *Outdated) findSnapshots() {
	s, text := o.scan.store, AsText(o.old).WithTurns()
	lasting, passing := s.Snapshots(text[0]), s.Snapshots(text[1])
	for _, at := range o.Lasting {
		if at <= len(o.Tokens) && !slices.Contains(passing, at) {
			lasting = append(lasting, at)
		}
	}
	o.Lasting, o.Passing = slices.Compact(slices.Sorted(slices.Values(lasting))), passing
}

// storedNow returns the chains in which the disk has the prompt for the new model. An engine may keep only whole blocks.
func (o Outdated) storedNow() (chains []Chain) {
	scan := o.scan
	seen := map[blocks.Link]bool{}
	for _, h := range scan.store.blocks.Heads(func(ns Namespace) bool {
		plain, _ := ns.SplitVariant()
		return plain.Tenant == o.Tenant && plain.Salt == o.Salt && slices.Contains(scan.now.StoredUnder(), ns.Fingerprint) && scan.usable(ns.WithoutTurns())
	}) {
		c := Chain{Namespace: h.Namespace.WithoutTurns(), BlockTokens: h.BlockTokens, Tokens: o.Tokens}
		if seen[c.Namespace.Root()] {
			continue
		}
		seen[c.Namespace.Root()] = true
		reach := scan.store.blocks.Match(c).Tokens()
		for _, in := range c.WithTurns() {
			reach = max(reach, scan.store.blocks.MatchSnapshot(in).Tokens())
		}
		if reach > 0 && len(c.Tokens)-reach <= c.BlockTokens {
			chains = append(chains, c)
		}
	}
	return chains
}
