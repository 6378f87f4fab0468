package llamacpp

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tidwall/gjson"

	"rekindle/backend"
	"rekindle/cache"
)

// turn is one request. Apart from the last group, its fields belong to whoever holds the run's gate.
type turn struct {
	run   *run
	req   *backend.Request // only until it is admitted
	path  string
	body  []byte
	cuts  []cache.Cut
	scope scope
	store bool

	asksFor int  // the client's own choice of a slot
	afresh  bool // the engine is to reuse nothing
	lora    json.RawMessage
	release func() // lets a router unload the model

	rendering atomic.Pointer[rendering] // anyone may set it
	prompt                              // without tokens until they are needed, or if none can be told
	slot      int                       // where it is expected, and then where it runs
	pinned    bool                      // the engine was told the slot, and honours that
	from      *holding                  // what the engine is expected to start from
	continues *turn
	repeats   *holding  // the slot's content, if that came from this very prompt
	since     time.Time // when the oldest unsaved turn that it carries was admitted
	waitedFor []*turn
	decided   chan struct{} // closed once it is admitted, or has given up

	// Of a prefill in steps.
	planned     bool
	stops       []int // still to come
	step        *turn // in progress
	steps       int
	stepOf      *turn // the request that this turn is a step of
	lasting     []int // the places of its lasting snapshots
	selfServing bool  // see holding

	// Fixed once admitted.
	admitted    time.Time
	reuse       backend.Reuse
	promised    int // tokens expected from the engine's RAM cache
	prefilled   int // tokens computed ahead of it, and so outside its own time
	prefillTook time.Duration
	firstSeen   atomic.Int64

	finished chan struct{}
	outcome  backend.Outcome // set before finished closes

	mu      sync.Mutex
	settled bool
	pending []func()
}

func newTurn(r *run, req *backend.Request) *turn {
	t := &turn{
		run: r, req: req, path: req.Path, body: req.Body, cuts: req.Cuts, slot: anySlot,
		scope: scope{Tenant: req.Tenant, Salt: req.Salt}, store: r.storing && !req.NoStore,
		decided: make(chan struct{}), finished: make(chan struct{}),
	}
	t.asksFor, t.afresh = anySlot, r.settings.noReuse
	if asked := t.field("id_slot"); asked.Type == gjson.Number {
		t.asksFor = int(asked.Int())
	}
	if asked := t.field("cache_prompt"); asked.IsBool() {
		t.afresh = !asked.Bool()
	}
	if r.adapters != "" {
		t.chooseAdapters(r.adapters)
	}
	// KV that the engine has shifted into place is approximate.
	if t.field("n_cache_reuse").Int() > 0 {
		t.scope.Variant += "+shifted"
	}
	return t
}

// field reads one of the engine's own fields, where the route passes those on. Few requests have any.
func (t *turn) field(name string) gjson.Result {
	if !t.steerable() || !bytes.Contains(t.body, []byte(name)) {
		return gjson.Result{}
	}
	return lastField(t.body, name)
}

// chosenSlot is the one that the client asks for, where it may have it.
func (t *turn) chosenSlot() int {
	if t.asksFor < 0 || t.run.profile.Mixed {
		return anySlot
	}
	return t.asksFor % len(t.run.slots)
}

// set adds a field at the end of the request, where it overrides however many of that name the client sent.
func (t *turn) set(field string, value any) {
	body := t.req.Body
	end := bytes.LastIndexByte(body, '}')
	if front := bytes.TrimSpace(body[:end]); len(front) > 1 {
		t.req.Body = fmt.Appendf(slices.Clip(front), ",%q:%v}", field, value)
	}
}

// failed reports whether the request is known to have ended early, so that its slot may hold anything.
func (t *turn) failed() bool { return isClosed(t.finished) && !t.outcome.Complete }

// outcomeSoFar has no counts until the request has ended.
func (t *turn) outcomeSoFar() backend.Outcome {
	if isClosed(t.finished) {
		return t.outcome
	}
	return backend.NoCounts
}

// steerable reports whether the engine passes id_slot and cache_prompt on from this route.
func (t *turn) steerable() bool { return t.path != pathMessages }

func (t *turn) pin(slot int) {
	t.slot, t.pinned = slot, t.steerable()
	t.set("id_slot", slot)
}

func (t *turn) Identity() backend.Identity { return t.run.identity }

func (t *turn) Responding() { t.firstSeen.CompareAndSwap(0, int64(time.Since(t.admitted))) }

func (t *turn) Finish(o backend.Outcome) backend.Reuse {
	r := t.run
	t.mu.Lock()
	if t.store && !t.settled {
		t.pending = append(t.pending, r.env.Store.Pend())
	}
	t.mu.Unlock()
	t.outcome = o
	close(t.finished)
	if r.life.Err() != nil {
		t.drop()
	}
	if t.release != nil {
		t.release()
	}
	signal(r.slotFreed)
	signal(r.saveWanted)
	if o.CachedTokens >= 0 {
		if o.CachedTokens < t.promised-cache.DefaultBlockTokens {
			r.ramMisled.Store(true)
		}
		if o.Recomputed > cache.DefaultBlockTokens {
			r.stepWasted.Store(time.Now().UnixNano())
		}
		// What was prefilled in steps lies outside this request's time. Each step has been measured by itself.
		computed, took := o.PromptTokens-o.CachedTokens-t.prefilled, cmp.Or(time.Duration(t.firstSeen.Load()), o.Prefill)
		r.rates.ObservePrefill(r.env.Store, r.fingerprints, computed, took)
	}
	return t.reuse
}

// settle says that the turn's KV is queued, or will never be.
func (t *turn) settle() { t.end(false) }

// drop settles a turn whose KV was wanted and is lost.
func (t *turn) drop() { t.end(t.store) }

func (t *turn) end(lost bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if lost && !t.settled {
		t.run.env.Store.Dropped()
	}
	for _, done := range t.pending {
		done()
	}
	t.settled, t.pending = true, nil
}

// inherit takes over the save of a turn whose prompt this one extends.
func (t *turn) inherit(old *turn) {
	t.mu.Lock()
	if !t.settled {
		t.pending = append(t.pending, t.run.env.Store.Pend())
	}
	t.mu.Unlock()
	t.since, t.lasting = old.since, slices.Concat(old.lasting, t.lasting)
	old.settle()
}
