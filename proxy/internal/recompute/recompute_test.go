package recompute

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"rekindle/backend"
	"rekindle/cache"
	"rekindle/proxy/internal/pool"
)

const promptTokens = 128

// world is a real store and one fake engine, whose KV type has just changed. It runs on synctest's clock.
type world struct {
	*Planner
	t     *testing.T
	model cache.Model

	busy, stopped atomic.Bool
	mu            sync.Mutex
	fail          error
	interrupt     context.CancelFunc
	turns         []backend.Recomputation
}

func tokensOf(seed int) []int32 { return slices.Repeat([]int32{int32(seed)}, promptTokens) }

func (w *world) save(ctx context.Context, tokens []int32) cache.Chain {
	chain := cache.Chain{Namespace: cache.Namespace{Fingerprint: w.model.Fingerprint()}, Tokens: tokens}
	if err := w.store.Save(ctx, chain, func(int) ([]byte, error) { return []byte("kv"), nil }); err != nil {
		w.t.Error(err)
	}
	return chain
}

// inWorld has one pin, and then conversations with the seeds from 1 on, the last of them the latest.
func inWorld(t *testing.T, conversations int, test func(*world)) {
	synctest.Test(t, func(t *testing.T) {
		store, err := cache.Open(cache.Options{Dir: t.TempDir(), MaxSize: 64 << 20})
		if err != nil {
			t.Fatal(err)
		}
		defer store.Close()
		w := &world{t: t, Planner: &Planner{store: store}}
		run := func(kvType string) {
			w.model = store.NoteModel("engine", kvType, cache.Model{
				Engine: "fake", Known: true, Fingerprints: []string{"own"}, Tokenizer: "t", Lineage: "l", Traits: map[string]string{"KV type": kvType},
			})
		}
		run("f16")
		if err := store.Pin(t.Context(), "team", w.save(t.Context(), tokensOf(0))); err != nil {
			t.Fatal(err)
		}
		for seed := range conversations {
			time.Sleep(time.Second)
			w.save(t.Context(), tokensOf(seed+1))
		}
		run("q8_0")
		time.Sleep(time.Second)
		w.Planner = New(store, w, slog.New(slog.DiscardHandler))
		defer w.Close()
		test(w)
	})
}

func (w *world) Engines() []Engine {
	if w.stopped.Load() {
		return nil
	}
	return []Engine{{"engine", false, backend.Recomputer{Fingerprint: w.model.Fingerprint(), Usable: func(cache.Namespace) bool { return true }, Compute: w.compute}}}
}

func (w *world) HasOtherWork(string) bool { return false }

func (w *world) WhileIdle(ctx context.Context, _ string, work func(context.Context) error) error {
	if w.busy.Load() {
		return pool.ErrBusy
	}
	idle, cancel := context.WithCancel(ctx)
	defer cancel()
	w.mu.Lock()
	w.interrupt = cancel
	w.mu.Unlock()
	return work(idle)
}

func (w *world) compute(ctx context.Context, r backend.Recomputation) (backend.Prefill, error) {
	w.mu.Lock()
	w.turns = append(w.turns, r)
	fail := w.fail
	w.mu.Unlock()
	if err := errors.Join(fail, backend.Sleep(ctx, time.Second)); err != nil {
		return backend.Prefill{}, err
	}
	w.save(cache.ForRequest(ctx, r.ID), r.Tokens)
	return backend.Prefill{To: len(r.Tokens)}, nil
}

func (w *world) want(after time.Duration, want Figures, pending bool) {
	w.t.Helper()
	time.Sleep(after)
	w.Look()
	synctest.Wait()
	if got, saves := w.Figures(nil), w.store.Counters().PendingSaves; got != want || saves > 0 != pending {
		w.t.Fatalf("got %+v and %d pending saves, want %+v", got, saves, want)
	}
}

func TestWorkStopsUnusedAndGoesOnOnceARequestUsesSome(t *testing.T) {
	inWorld(t, 20, func(w *world) {
		w.want(0, Figures{Waiting: Waiting{1, 16}}, true)
		if got := w.WaitingFor(w.store.EarlierModels(w.model)[0].Fingerprint(), nil); got != (Waiting{1, 16}) {
			t.Errorf("the old KV is listed with %+v", got)
		}
		w.want(time.Minute, Figures{Pins: 1, Conversations: 16, Tokens: 17 * promptTokens}, false)
		if w.turns[0].Pin != "team" || w.turns[1].Tokens[0] != 20 {
			t.Errorf("it began with %+v", w.turns[:2])
		}
		prompt := func() []int32 { return tokensOf(20) }
		w.Served("engine", w.model.Fingerprint(), "another tenant", "", promptTokens, prompt)
		w.Served("engine", w.model.Fingerprint(), "", "", 0, prompt)
		w.want(time.Minute, Figures{Pins: 1, Conversations: 16, Tokens: 17 * promptTokens}, false)
		w.Served("engine", w.model.Fingerprint(), "", "", promptTokens, prompt)
		w.Served("engine", w.model.Fingerprint(), "", "", promptTokens, prompt)
		w.want(time.Minute, Figures{Pins: 1, Conversations: 18, Tokens: 19 * promptTokens, UsedTokens: promptTokens}, false)
		other := "another tenant"
		if got := w.Figures(&other); got != (Figures{}) {
			t.Errorf("another tenant sees %+v", got)
		}
	})
}

func TestWorkGivesWayAndIsNotPendingForEverOnABusyEngine(t *testing.T) {
	inWorld(t, 0, func(w *world) {
		waiting := Figures{Waiting: Waiting{PendingPins: 1}}
		w.want(0, waiting, true)
		w.busy.Store(true)
		w.interrupt()
		w.want(time.Minute, waiting, true)
		w.want(10*time.Minute, waiting, false)
		w.busy.Store(false)
		w.want(time.Minute, Figures{Pins: 1, Tokens: promptTokens}, false)
		if len(w.turns) != 2 || !w.turns[0].Rested || w.turns[1].Rested {
			t.Errorf("got the turns %+v", w.turns)
		}
	})
}

func TestWorkWaitsForAStoppedEngineAndForAPurge(t *testing.T) {
	inWorld(t, 1, func(w *world) {
		w.want(0, Figures{Waiting: Waiting{1, 1}}, true)
		w.stopped.Store(true)
		w.interrupt()
		w.want(time.Minute, Figures{}, false)
		w.stopped.Store(false)
		w.want(0, Figures{Waiting: Waiting{1, 1}}, true)
		resume := w.Pause()
		w.want(time.Minute, Figures{}, false)
		resume()
		w.want(time.Minute, Figures{Pins: 1, Conversations: 1, Tokens: 2 * promptTokens}, false)
	})
}

func TestAPromptThatKeepsFailingIsLeftAlone(t *testing.T) {
	for failure, tries := range map[error]int{errors.New("the engine crashed"): maxFailures, backend.Refusal{Message: "too long"}: 1} {
		inWorld(t, 0, func(w *world) {
			w.mu.Lock()
			w.fail = failure
			w.mu.Unlock()
			w.want(time.Hour, Figures{Failed: 1}, false)
			if tries > 1 {
				w.store.NoteModel("engine", "its next run", w.model)
				w.want(time.Hour, Figures{Failed: 1}, false)
			}
			if len(w.turns) != tries {
				t.Errorf("%v: %d tries, want %d", failure, len(w.turns), tries)
			}
		})
	}
}

func TestWaitingEndsTheSentence(t *testing.T) {
	for w, want := range map[Waiting]string{
		{}: "", {0, 1}: "1 conversation is being recomputed", {0, 12}: "12 conversations are being recomputed",
		{2, 1}: "2 pinned prompts and 1 conversation are being recomputed",
	} {
		if got := strings.TrimPrefix(w.After("change"), "change"); strings.TrimPrefix(got, ": ") != want || got == ": " {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}
