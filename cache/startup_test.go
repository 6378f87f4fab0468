package cache

import (
	"fmt"
	"math/rand/v2"
	"path/filepath"
	"sync"
	"testing"

	"rekindle/cache/damagetest"
)

// openSlowly opens a store whose indexing, like that of a very large one, ends only after finish is called.
func openSlowly(t *testing.T, opts Options) (s *Store, finish func()) {
	release := make(chan struct{})
	opts.beforeIndexing = func() { <-release }
	s, finish = open(t, opts), sync.OnceFunc(func() { close(release) })
	t.Cleanup(finish)
	return s, finish
}

func TestSavesNeedNotWaitForTheIndexes(t *testing.T) {
	t.Parallel()
	s := open(t, Options{Dir: memoryDir(t), Quotas: map[string]int64{"a": 1 << 20}})
	old, thinned := newPrompt(1, 10, 1000).save(t, s), newPrompt(2, 6, 1000).snapshot(t, s)
	over := newPrompt(3, 32, 25_000).of("a").save(t, s)
	must(t, s.Close())

	s, finish := openSlowly(t, s.opts)
	longer := newPrompt(1, 20, 1000).save(t, s)
	longer.expect(t, s, 20)
	newPrompt(2, 14, 1000).snapshot(t, s).expectSnapshot(t, s, 14)
	must(t, s.RemoveSnapshots(ctx, thinned.Chain, 6))
	latest := newPrompt(4, 32, 25_000).of("a")
	must(t, s.Save(ctx, latest.Chain, latest.block, DropIfBusy))
	stalled := newPrompt(5, 24, 1<<20)
	resume := stalledSave(t, s, stalled, true)

	finish()
	must(t, s.budget.Upkeep(ctx))
	must(t, resume())
	stalled.expectSnapshot(t, s, 24)
	thinned.expectSnapshot(t, s, 0)
	old.expect(t, s, 10)
	latest.expect(t, s, 32)
	over.expect(t, s, 4)
	if checkWhole(t, s); s.Counters().SavesDropped+s.Counters().Errors != 0 {
		t.Errorf("%+v", s.Counters())
	}
}

func TestAnEarlySaveToAFullFileWaitsForEviction(t *testing.T) {
	t.Parallel()
	s := open(t, Options{Dir: memoryDir(t), MaxSize: 4 << 20})
	for i := range 10 {
		newPrompt(i, 16, 25_000).save(t, s)
	}
	must(t, s.Close())
	s, finish := openSlowly(t, s.opts)
	late := newPrompt(10, 64, 25_000)
	must(t, s.Save(ctx, late.Chain, late.block, DropIfBusy))
	if c := s.Counters(); c.SavesDropped != 1 || c.Bytes > 4<<20 {
		t.Errorf("%+v", c)
	}
	must(t, s.Save(ctx, late.Chain, func(i int) ([]byte, error) {
		finish()
		return late.block(i)
	}))
	late.expect(t, s, 64)
	checkWhole(t, s)
}

// A save that goes ahead of the check of all pages must meet damage as safely as one after it.
func TestEarlySavesToADamagedStoreGiveNoWrongByte(t *testing.T) {
	t.Parallel()
	s := open(t, Options{Dir: memoryDir(t)})
	old := newPrompt(1, 600, 10).save(t, s)
	must(t, s.Close())
	sound := damagetest.Read(t, kvPath(s))
	var stores sync.WaitGroup
	turns := make(chan struct{}, 32)
	for seed := range faultCount(64, 4000) {
		turns <- struct{}{}
		stores.Go(func() {
			defer func() { <-turns }()
			t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
				opts := Options{Dir: memoryDir(t)}
				sound.With(damagetest.Damages[seed%len(damagetest.Damages)], rand.New(rand.NewPCG(uint64(seed), 13))).Write(t, filepath.Join(opts.Dir, "kv.db"))
				s, finish := openSlowly(t, opts)
				late := newPrompt(1, 800, 10)
				_ = s.Save(ctx, late.Chain, late.block, DropIfBusy) // the restores show whether it worked
				late.restore(t, s)
				finish()
				_, err := s.Verify(ctx)
				must(t, err)
				late.save(t, s).expect(t, s, 800)
				old.expect(t, s, 600)
				checkWhole(t, s)
			})
		})
	}
	stores.Wait()
}
