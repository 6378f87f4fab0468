package boltfile

import (
	"slices"
	"testing"
)

func TestOnlyLongStretchesArePrefetchedAndInTheOrderOfNeed(t *testing.T) {
	at := func(group int, mib int64) coldBlob { return coldBlob{group, mib << 20, (mib+2)<<20 - 100} }
	got := slices.Concat(stretchesOf([]coldBlob{at(0, 52), at(1, 50), at(2, 54), at(3, 30), at(4, 4), at(5, 2), at(6, 0)})...)
	if want := []coldBlob{at(1, 50), at(0, 52), at(2, 54), at(6, 0), at(5, 2), at(4, 4)}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}
