package nextturn

import (
	"context"
	"errors"
	"time"

	"rekindle/backend"
	"rekindle/proxy/internal/pool"
)

const (
	// A reply with less text than this is fewer than minTokens, in any language.
	minAnswerBytes = 96
	// An engine must have been idle for this long, so that a client which answers at once meets no work.
	quietFor = 100 * time.Millisecond
	// patience is how long a job waits for its engine to be idle.
	patience  = 2 * time.Minute
	pollEvery = 50 * time.Millisecond
)

// Engine is the one that served a turn.
type Engine interface {
	Name() string
	// WhileIdle runs work with a context that ends when a request comes. It starts no engine, and gives pool.ErrBusy for one that has a request.
	WhileIdle(ctx context.Context, work func(context.Context) error) error
	// Prefill is backend.Adapter's, for a request in the client's API. Only work may call it.
	Prefill(ctx context.Context, body []byte) (backend.Prefill, error)
}

// prepare computes the next turn, if that is worth it. It starts again after each request that interrupts it.
func (t *Turn) prepare(ctx context.Context, engine Engine) {
	body := t.predict()
	for deadline := time.Now().Add(patience); body != nil && time.Now().Before(deadline); {
		err := engine.WhileIdle(ctx, func(idle context.Context) error { return t.attempt(idle, engine, body) })
		// Any other failure costs only the head start: the next turn is computed when it comes.
		if !errors.Is(err, pool.ErrBusy) || backend.Sleep(ctx, pollEvery) != nil {
			return
		}
	}
}

func (t *Turn) attempt(idle context.Context, engine Engine, body []byte) error {
	if _, taken := t.planner.working.LoadOrStore(engine.Name(), t); taken {
		return pool.ErrBusy
	}
	defer t.planner.working.Delete(engine.Name())
	if backend.Sleep(idle, quietFor) != nil {
		return pool.ErrBusy
	}
	if !t.spendCredit() {
		return nil
	}
	done, err := engine.Prefill(idle, body)
	interrupted := idle.Err() != nil
	t.note(done, err == nil && !interrupted)
	if interrupted {
		return pool.ErrBusy
	}
	return err
}

// predict returns the next turn's request, or nil if it is not to be computed.
func (t *Turn) predict() []byte {
	p, format := t.planner, t.kind.format
	c := readConversation(format, t.body, t.reply, t.streamed)
	if c == nil || c.answer.bytes < minAnswerBytes && !c.dropsEarlierReasoning() {
		return nil
	}
	habit, alike := c.shownHabit(), kind{client: t.kind.client, calls: c.answer.call != ""}

	p.mu.Lock()
	t.kind, t.weighed = alike, true
	t.kind.first, t.kind.reasoned = len(c.earlier) == 0, c.answer.reasoning.returned || c.dropsEarlierReasoning()
	if !habit.known {
		habit = p.habits.get(alike)
	} else if t.kind.reasoned {
		p.habits.set(alike, habit)
	}
	worthTrying := p.records.get(t.kind).worthTrying()
	p.mu.Unlock()

	if !worthTrying {
		return nil
	}
	if !habit.known {
		habit = c.usualHabit()
	}
	return format.PromptOnly(c.next(habit))
}

// spendCredit asks again, since other jobs may have used the credit up while this one waited.
func (t *Turn) spendCredit() bool {
	p := t.planner
	p.mu.Lock()
	defer p.mu.Unlock()
	if r := p.records.get(t.kind); !t.tried && r.worthTrying() {
		r.earn(-1)
		p.records.set(t.kind, r)
		t.tried = true
	}
	return t.tried
}

// note counts what one attempt has computed.
func (t *Turn) note(done backend.Prefill, whole bool) {
	p := t.planner
	p.mu.Lock()
	defer p.mu.Unlock()
	if computed := int64(done.To - done.From); computed > 0 {
		if t.prefill.To == 0 {
			t.prefill.From = done.From
			p.count(t, Figures{Prefills: 1})
		}
		t.prefill.To = done.To
		p.count(t, Figures{Tokens: computed})
	}
	if whole {
		r := p.records.get(t.kind)
		r.needless++
		if t.prefill.To-t.prefill.From >= minTokens {
			r.needless = 0
		}
		p.records.set(t.kind, r)
	}
}
