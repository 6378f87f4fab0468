// Package nextturn computes the start of a chat's next prompt while its user reads the reply.
//
// A thinking model's template drops the reasoning from the history, so the next prompt leaves the engine's
// KV where the last answer began. This package writes that history as the client will, and has an idle engine compute it.
//
// Invariants:
//
//   - A client's request never waits for more than one small batch of this work.
//   - Text is held in memory only, within maxHeldBytes, and only until the work is done or dropped.
//   - Work that is still to be done counts as a pending save.
package nextturn

import (
	"bytes"
	"context"
	"slices"
	"sync"
	"sync/atomic"

	"rekindle/backend"
	"rekindle/cache"
	"rekindle/proxy/wire"
)

const (
	// maxHeldBytes bounds the text of all prompts and replies together. A turn that does not fit gets no prefill.
	maxHeldBytes = 256 << 20
	// maxJobs bounds the prefills that wait for an engine.
	maxJobs = 256
	// A next turn adds its reply and tool results to the earlier one, and no more messages than this.
	maxNewMessages = 256
	// Fewer tokens than this are not worth computing ahead.
	minTokens = 32
)

// Figures say how much was computed ahead, and how much of that a next turn then used.
type Figures struct {
	Prefills   int64
	Tokens     int64
	UsedTokens int64
}

// Planner is safe for concurrent use.
type Planner struct {
	store   *cache.Store
	life    context.Context
	stop    context.CancelFunc
	workers sync.WaitGroup
	held    atomic.Int64
	working sync.Map // by engine: the one turn that it computes

	mu       sync.Mutex
	jobs     map[*Turn]context.CancelFunc
	awaited  recent[uint64, *Turn] // by the hash of the whole prompt
	records  recent[kind, record]
	habits   recent[kind, reasoningHabit] // by client and calls alone
	byTenant map[string]Figures
}

// New returns a planner that must be closed.
func New(store *cache.Store) *Planner {
	p := &Planner{store: store, jobs: map[*Turn]context.CancelFunc{}, byTenant: map[string]Figures{}}
	p.life, p.stop = context.WithCancel(context.Background())
	return p
}

// Close drops the work that is still to be done, and waits for a batch that is running.
func (p *Planner) Close() {
	p.mu.Lock()
	p.stop()
	p.mu.Unlock()
	p.workers.Wait()
}

// Drop gives up all the work that is still to be done, and its text.
func (p *Planner) Drop() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, cancel := range p.jobs {
		cancel()
	}
}

// IsWorking reports whether a next turn has the engine with this name.
func (p *Planner) IsWorking(engine string) bool {
	_, working := p.working.Load(engine)
	return working
}

// Figures are one tenant's or, given nil, everyone's.
func (p *Planner) Figures(tenant *string) (sum Figures) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for name, f := range p.byTenant {
		if tenant == nil || *tenant == name {
			sum = sum.plus(f)
		}
	}
	return sum
}

// Forget removes a tenant's figures.
func (p *Planner) Forget(tenant string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.byTenant, tenant)
}

func (f Figures) plus(other Figures) Figures {
	return Figures{f.Prefills + other.Prefills, f.Tokens + other.Tokens, f.UsedTokens + other.UsedTokens}
}

// Turn is one request and its reply. All its methods do nothing on nil.
type Turn struct {
	planner  *Planner
	key      uint64
	streamed bool
	follows  *Turn

	// Both are nil once the text is given up.
	body, reply []byte
	held        int64

	// Guarded by the planner's mu, once the reply has ended.
	kind    kind
	tokens  int  // of the prompt and the reply
	weighed bool // the reply was one that a prefill could follow
	tried   bool
	prefill backend.Prefill
}

// Begin takes note of a request, and ends the work for the turn that it follows or repeats. agent is its User-Agent.
func (p *Planner) Begin(r *wire.Request, tenant, agent string) *Turn {
	if apis[r.Format] == nil || len(r.Parts) == 0 {
		return nil
	}
	t := &Turn{planner: p, key: r.Parts[len(r.Parts)-1].End.Key, streamed: r.Stream}
	t.kind.client = client{tenant, r.Model, agent[:min(len(agent), 256)], r.Format}
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, part := range slices.Backward(r.Parts[max(len(r.Parts)-maxNewMessages, 0):]) {
		earlier := p.awaited.get(part.End.Key)
		if earlier == nil {
			continue
		}
		p.awaited.delete(earlier.key)
		if cancel := p.jobs[earlier]; cancel != nil {
			cancel()
		}
		if earlier.key != t.key {
			t.follows = earlier
		}
		break
	}
	return t
}

// KeepPrompt copies the request's body.
func (t *Turn) KeepPrompt(body []byte) {
	if t.hold(len(body)) {
		t.body = bytes.Clone(body)
	}
}

// KeepReply takes the reply as the client gets it: whole, or line by line.
func (t *Turn) KeepReply(shown []byte) {
	if t.hold(len(shown)) {
		t.reply = append(t.reply, shown...)
	}
}

const givenUp = -1

func (t *Turn) hold(size int) bool {
	if t == nil || t.held == givenUp {
		return false
	}
	t.held += int64(size)
	if t.planner.held.Add(int64(size)) > maxHeldBytes {
		t.release()
	}
	return t.held != givenUp
}

func (t *Turn) release() {
	t.planner.held.Add(-max(t.held, 0))
	t.body, t.reply, t.held = nil, nil, givenUp
}

// End learns from how the turn went and, if its reply is whole, plans the next one on this engine.
func (t *Turn) End(outcome backend.Outcome, engine Engine) {
	if t == nil {
		return
	}
	p := t.planner
	p.mu.Lock()
	defer p.mu.Unlock()
	if t.follows != nil && outcome.CachedTokens >= 0 {
		p.learn(t.follows, outcome.CachedTokens)
	}
	t.follows = nil
	if !outcome.Complete || t.body == nil || t.reply == nil || len(p.jobs) >= maxJobs || p.life.Err() != nil {
		t.release()
		return
	}
	t.tokens = outcome.PromptTokens + outcome.CompletionTokens
	ctx, cancel := context.WithCancel(p.life)
	p.jobs[t] = cancel
	p.awaited.set(t.key, t)
	done := p.store.ReserveSave()
	p.workers.Go(func() {
		defer done()
		defer cancel()
		t.prepare(ctx, engine)
		t.release()
		p.mu.Lock()
		defer p.mu.Unlock()
		delete(p.jobs, t)
	})
}

// learn settles an earlier turn, whose next one found this many tokens cached. The caller holds mu.
func (p *Planner) learn(earlier *Turn, cached int) {
	if !earlier.weighed {
		return
	}
	r, done := p.records.get(earlier.kind), earlier.prefill
	used := max(min(cached, done.To)-done.From, 0)
	switch {
	case done.To-done.From < minTokens:
		r.earn(unpreparedCredit)
		if !earlier.tried && cached < earlier.tokens-cache.DefaultBlockTokens {
			r.needless = 0
		}
	case used > 0:
		r.earn(usedCredit)
	default:
		r.earn(-wrongCredit)
	}
	p.records.set(earlier.kind, r)
	p.count(earlier, Figures{UsedTokens: int64(used)})
}

func (p *Planner) count(t *Turn, f Figures) {
	p.byTenant[t.kind.tenant] = p.byTenant[t.kind.tenant].plus(f)
}
