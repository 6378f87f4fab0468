package nextturn

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/tidwall/gjson"

	"rekindle/backend"
	"rekindle/cache"
	"rekindle/proxy/internal/pool"
	"rekindle/proxy/wire"
)

var longAnswer = strings.Repeat("An answer. ", 20)

type fakeEngine struct {
	inFlight  atomic.Int64
	interrupt atomic.Pointer[context.CancelFunc]
	prefill   func(context.Context) backend.Prefill

	mu     sync.Mutex
	bodies []string
}

func (e *fakeEngine) Name() string { return "engine" }

func (e *fakeEngine) WhileIdle(ctx context.Context, work func(context.Context) error) error {
	if e.inFlight.Load() > 0 {
		return pool.ErrBusy
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	e.interrupt.Store(&cancel)
	return work(ctx)
}

func (e *fakeEngine) Prefill(ctx context.Context, body []byte) (backend.Prefill, error) {
	e.mu.Lock()
	e.bodies = append(e.bodies, string(body))
	e.mu.Unlock()
	return e.prefill(ctx), nil
}

func (e *fakeEngine) calls() int {
	e.mu.Lock()
	defer e.mu.Unlock()
	return len(e.bodies)
}

type bed struct {
	*testing.T
	*Planner
	engine *fakeEngine
}

func newBed(t *testing.T) bed {
	store, err := cache.Open(cache.Options{Dir: t.TempDir(), MaxSize: cache.MinSize})
	if err != nil {
		t.Fatal(err)
	}
	b := bed{t, New(store), &fakeEngine{prefill: func(context.Context) backend.Prefill { return backend.Prefill{From: 100, To: 300} }}}
	t.Cleanup(func() {
		b.Close()
		if held := b.held.Load(); held != 0 {
			t.Errorf("%d bytes of text are still held", held)
		}
		store.Close()
	})
	return b
}

// chat is conversation number n, with these messages after its first.
func chat(n int, more ...string) string {
	return fmt.Sprintf(`{"messages":%s}`, array(append([]string{fmt.Sprintf(`{"role":"user","content":"%d"}`, n)}, more...)))
}

var (
	plainAnswer = `{"role":"assistant","content":"` + longAnswer + `"}`
	thoughtful  = `{"role":"assistant","reasoning_content":"Hm.","content":"` + longAnswer + `"}`
	question    = `{"role":"user","content":"And?"}`
)

func (b bed) serve(body, message string, cached int) {
	r, err := wire.Chat.Parse([]byte(body), "")
	if err != nil {
		b.Fatal(err)
	}
	turn := b.Begin(r, "", "test")
	turn.KeepPrompt(r.Body)
	turn.KeepReply([]byte(`{"choices":[{"message":` + message + `}]}`))
	turn.End(backend.Outcome{Complete: true, PromptTokens: 100, CompletionTokens: 200, CachedTokens: cached}, b.engine)
}

func (b bed) until(happened func() bool) {
	b.Helper()
	for deadline := time.Now().Add(time.Minute); !happened(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			b.Fatal("gave up waiting")
		}
	}
}

func (b bed) turn(body, message string, cached int) {
	b.serve(body, message, cached)
	b.until(func() bool { return b.store.Counters().PendingSaves == 0 })
}

func (b bed) wantCalls(want int) {
	b.Helper()
	if got := b.engine.calls(); got != want {
		b.Fatalf("the engine was asked %d times, want %d", got, want)
	}
}

const shortAnswer = `{"role":"assistant","content":"Yes."}`

func TestFiguresSayHowMuchOfAPrefillTheNextTurnUsed(t *testing.T) {
	t.Parallel()
	b := newBed(t)
	b.turn(chat(1), thoughtful, 0)
	b.turn(chat(1, plainAnswer, question), shortAnswer, 250)
	other := "other"
	if got, want := b.Figures(nil), (Figures{1, 200, 150}); got != want || b.Figures(&other) != (Figures{}) {
		t.Errorf("got %+v, want %+v and nothing for another tenant", got, want)
	}
}

func TestTrafficWithoutNextTurnsStopsGettingPrefillsUntilOneComes(t *testing.T) {
	t.Parallel()
	b := newBed(t)
	for n := range 20 {
		b.turn(chat(n), thoughtful, 0)
	}
	b.wantCalls(fullCredit)
	b.turn(chat(19, plainAnswer, question), shortAnswer, 100)
	b.turn(chat(20), thoughtful, 0)
	b.wantCalls(fullCredit + 1)
}

func TestPrefillsThatNextTurnsDoNotUseBecomeRare(t *testing.T) {
	t.Parallel()
	b := newBed(t)
	for n := range 18 {
		b.turn(chat(n), thoughtful, 0)
		b.turn(chat(n, shortAnswer, question), shortAnswer, 100)
	}
	if calls := b.engine.calls(); calls > 6 {
		t.Errorf("%d of 18 turns were prefilled, though none was used", calls)
	}
}

func TestAnEngineThatHasTheHistoryIsLeftAloneUntilATurnComputesItAgain(t *testing.T) {
	t.Parallel()
	b := newBed(t)
	b.engine.prefill = func(context.Context) backend.Prefill { return backend.Prefill{From: 300, To: 300} }
	for n := range 5 {
		b.turn(chat(n), plainAnswer, 0)
		b.turn(chat(n, plainAnswer, question), shortAnswer, 300)
	}
	b.turn(chat(5), plainAnswer, 0)
	b.wantCalls(2)
	b.turn(chat(5, plainAnswer, question), shortAnswer, 100)
	b.turn(chat(6), plainAnswer, 0)
	b.wantCalls(3)
	if got := b.Figures(nil); got != (Figures{}) {
		t.Errorf("got %+v for no work", got)
	}
}

func TestAClientsHabitIsKnownFromItsOtherConversations(t *testing.T) {
	t.Parallel()
	b := newBed(t)
	b.turn(chat(1), thoughtful, 0)
	b.turn(chat(1, thoughtful, question), thoughtful, 100)
	b.turn(chat(2), thoughtful, 0)
	for i, want := range []string{"", "Hm.", "Hm."} {
		if got := gjson.Get(b.engine.bodies[i], "messages.@reverse.1.reasoning_content").Str; got != want {
			t.Errorf("prefill %d has the reasoning %q, want %q", i, got, want)
		}
	}
}

func TestAPrefillWaitsForAnIdleEngineAndGivesWayToRequests(t *testing.T) {
	t.Parallel()
	b := newBed(t)
	b.engine.prefill = func(ctx context.Context) backend.Prefill {
		if b.engine.calls() > 1 {
			return backend.Prefill{From: 150, To: 300}
		}
		<-ctx.Done()
		return backend.Prefill{From: 100, To: 150}
	}
	b.engine.inFlight.Add(1)
	b.serve(chat(1), thoughtful, 0)
	time.Sleep(3 * quietFor)
	b.wantCalls(0)
	if b.store.Counters().PendingSaves != 1 {
		t.Error("the waiting prefill is not pending")
	}
	b.engine.inFlight.Add(-1)
	b.until(func() bool { return b.engine.calls() == 1 })
	(*b.engine.interrupt.Load())()
	b.until(func() bool { return b.store.Counters().PendingSaves == 0 })
	if got, want := b.Figures(nil), (Figures{1, 200, 0}); got != want {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

func TestAWaitingPrefillIsDroppedWhenItsTurnComesOrOnAPurge(t *testing.T) {
	t.Parallel()
	b := newBed(t)
	b.engine.inFlight.Add(1)
	b.serve(chat(1), thoughtful, 0)
	b.turn(chat(1, plainAnswer, question), shortAnswer, 100)
	b.serve(chat(2), thoughtful, 0)
	b.Drop()
	b.until(func() bool { return b.store.Counters().PendingSaves == 0 })
	b.wantCalls(0)
}

func TestTextBeyondTheLimitIsNotHeld(t *testing.T) {
	t.Parallel()
	b := newBed(t)
	b.held.Add(maxHeldBytes - 100)
	b.turn(chat(1), thoughtful, 0)
	b.held.Add(100 - maxHeldBytes)
	b.wantCalls(0)
}
