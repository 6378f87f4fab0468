package cache

import (
	"context"
	"errors"
	"testing"
)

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
