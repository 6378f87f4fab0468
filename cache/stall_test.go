package cache

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"sync"
	"testing"
	"time"
)

// stalledSave begins a save whose source stops two thirds of the way, after some commits. resume lets it finish.
func stalledSave(t *testing.T, s *Store, p prompt, snapshot bool) (resume func() error) {
	stalled, release, done := make(chan struct{}), make(chan struct{}), make(chan error, 1)
	stall := sync.OnceFunc(func() { close(stalled); <-release })
	go func() {
		if snapshot {
			state := p.kv(0, len(p.Tokens))
			at := len(state) * 2 / 3
			gap := readerFunc(func([]byte) (int, error) { stall(); return 0, io.EOF })
			done <- s.SaveSnapshot(ctx, p.Chain, int64(len(state)), io.MultiReader(bytes.NewReader(state[:at]), gap, bytes.NewReader(state[at:])))
			return
		}
		done <- s.Save(ctx, p.Chain, func(i int) ([]byte, error) {
			if i >= len(p.Tokens)/4*2/3 {
				stall()
			}
			return p.block(i)
		})
	}()
	resume = sync.OnceValue(func() error { close(release); return <-done })
	t.Cleanup(func() { _ = resume() }) // before the store closes, if the test fails early
	<-stalled
	return resume
}

type readerFunc func([]byte) (int, error)

func (f readerFunc) Read(p []byte) (int, error) { return f(p) }

func TestStalledSourceHoldsUpNoOtherWriter(t *testing.T) {
	const tokens = 24
	p, tenant := newPrompt(1, tokens, 200_000).of("a"), "a"
	for name, c := range map[string]struct {
		meanwhile func(*testing.T, *Store, context.Context) error
		survives  bool
	}{
		"another save": {func(_ *testing.T, s *Store, ctx context.Context) error {
			q := newPrompt(2, 8, 1000)
			return s.Save(ctx, q.Chain, q.block)
		}, true},
		"the same save": {func(_ *testing.T, s *Store, ctx context.Context) error {
			state := p.kv(0, tokens)
			return errors.Join(s.Save(ctx, p.Chain, p.block), s.SaveSnapshot(ctx, p.Chain, int64(len(state)), bytes.NewReader(state)))
		}, true},
		"a compaction":       {func(_ *testing.T, s *Store, ctx context.Context) error { return s.Compact(ctx) }, true},
		"its tenant's purge": {func(_ *testing.T, s *Store, ctx context.Context) error { return s.Purge(ctx, &tenant) }, false},
		"a whole purge":      {func(_ *testing.T, s *Store, ctx context.Context) error { return s.Purge(ctx, nil) }, false},
		"saves that need its room": {func(t *testing.T, s *Store, ctx context.Context) error {
			for i := range 12 {
				q := newPrompt(2+i, 8, 250_000)
				must(t, s.Save(ctx, q.Chain, q.block))
				q.expect(t, s, 8)
			}
			return nil
		}, false},
	} {
		for _, snapshot := range []bool{false, true} {
			t.Run(fmt.Sprintf("%s, snapshot %v", name, snapshot), func(t *testing.T) {
				s := open(t, Options{Dir: memoryDir(t), MaxSize: 20 << 20})
				resume := stalledSave(t, s, p, snapshot)
				soon, cancel := context.WithTimeout(ctx, 30*time.Second)
				defer cancel()
				must(t, c.meanwhile(t, s, soon))
				must(t, resume())
				restore, want, dropped := p.restore, tokens, int64(0)
				if snapshot {
					restore = p.restoreSnapshot
				}
				if !c.survives {
					want, dropped = 0, 1
				}
				if got, counted := restore(t, s), s.Counters(); got != want || counted.SavesDropped != dropped || counted.Errors != 0 {
					t.Errorf("restored %d tokens, want %d: %+v", got, want, counted)
				}
				checkWhole(t, s)
			})
		}
	}
}

func TestSavesOfOverlappingChainsAtOnceKeepTheStoreWhole(t *testing.T) {
	s := open(t, Options{Dir: memoryDir(t), MaxSize: 2 << 20})
	var users sync.WaitGroup
	for user := range 6 {
		users.Go(func() {
			random := rand.New(rand.NewPCG(uint64(user), 12))
			for range 40 {
				p := newPrompt(random.IntN(4), 1+random.IntN(40), 15_000)
				if err := errors.Join(s.Save(ctx, p.Chain, p.block), p.trySnapshot(s)); err != nil {
					t.Error(err)
				}
				p.restore(t, s)
				p.restoreSnapshot(t, s)
			}
		})
	}
	users.Wait()
	checkWhole(t, s)
	if c := s.Counters(); c.Errors != 0 || c.BlocksEvicted == 0 || c.BytesRead == 0 {
		t.Errorf("%+v", c)
	}
}
