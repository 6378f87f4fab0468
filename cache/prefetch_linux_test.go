package cache

import (
	"context"
	"errors"
	"slices"
	"testing"
)

func TestOnlyLongStretchesArePrefetchedAndInTheOrderOfNeed(t *testing.T) {
	at := func(extent int, mib int64) coldPiece { return coldPiece{extent, mib << 20, (mib+2)<<20 - 100} }
	got := slices.Concat(stretchesOf([]coldPiece{at(0, 52), at(1, 50), at(2, 54), at(3, 30), at(4, 4), at(5, 2), at(6, 0)})...)
	if want := []coldPiece{at(1, 50), at(0, 52), at(2, 54), at(6, 0), at(5, 2), at(4, 4)}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestLoadFromAColdDiskComesBackWholeAndCanBeCancelled(t *testing.T) {
	s := open(t, Options{MaxSize: 256 << 20})
	p := newPrompt(1, 30, 700_000).save(t, s).snapshot(t, s)
	restart := func() {
		must(t, s.Close())
		chill(t, kvPath(s))
		s = open(t, s.opts)
	}
	restart()
	p.expect(t, s, 30)
	p.expectSnapshot(t, s, 30)
	restart()
	leaving, leave := context.WithCancel(ctx)
	defer leave()
	if n, err := s.Load(leaving, s.Match(p.Chain), func(int, []byte) error { leave(); return nil }); n != 1 || !errors.Is(err, context.Canceled) {
		t.Errorf("loaded %d blocks: %v", n, err)
	}
}
