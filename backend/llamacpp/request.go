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

// request implements backend.ActiveRequest. Apart from the last group, its fields belong to whoever holds the run's gate.
type request struct {
	run       *run
	outgoing  *backend.Request // only until it is admitted
	restoring time.Duration
	id        string
	path      string
	body      []byte
	cuts      []cache.PrefixHash
	scope     scope
	store     bool

	asksFor int  // the client's own choice of a slot
	afresh  bool // the engine is to reuse nothing
	lora    json.RawMessage
	release func() // lets a router unload the model

	rendering atomic.Pointer[rendering] // anyone may set it
	prompt                              // without tokens until they are needed, or if none can be told
	slot      int                       // where it is expected, and then where it runs
	pinned    bool                      // the engine was told the slot, and honours that
	from      *holding                  // what the engine is expected to start from
	continues *request
	repeats   *holding  // the slot's content, if that came from this very prompt
	since     time.Time // when the oldest unsaved request that it carries was admitted
	waitedFor []*request
	decided   chan struct{} // closed once it is admitted, or has given up

	// Of a prefill in steps.
	planned     bool
	stops       []int    // still to come
	step        *request // in progress
	steps       int
	stepOf      *request // the request that this is a step of
	lasting     []int    // the places of its lasting snapshots
	selfServing bool     // see holding
	replaces    *holding // see holding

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

func newRequest(r *run, outgoing *backend.Request) *request {
	req := &request{
		run: r, outgoing: outgoing, id: outgoing.ID, path: outgoing.Path, body: outgoing.Body, cuts: outgoing.Hashes, slot: anySlot,
		scope: scope{Tenant: outgoing.Tenant, Salt: outgoing.Salt}, store: r.storing && !outgoing.NoStore,
		decided: make(chan struct{}), finished: make(chan struct{}),
	}
	req.asksFor, req.afresh = anySlot, r.settings.NoReuse
	if asked := req.field("id_slot"); asked.Type == gjson.Number {
		req.asksFor = int(asked.Int())
	}
	if asked := req.field("cache_prompt"); asked.IsBool() {
		req.afresh = !asked.Bool()
	}
	if r.adapters != "" {
		req.chooseAdapters(r.adapters)
	}
	// KV that the engine has shifted into place is approximate.
	if req.field("n_cache_reuse").Int() > 0 {
		req.scope.Variant += "+shifted"
	}
	return req
}

// field reads one of the engine's own fields, where the route passes those on. Few requests have any.
func (req *request) field(name string) gjson.Result {
	if !req.steerable() || !bytes.Contains(req.body, []byte(name)) {
		return gjson.Result{}
	}
	return lastField(req.body, name)
}

// chosenSlot is the one that the client asks for, where it may have it.
func (req *request) chosenSlot() int {
	if req.asksFor < 0 || req.run.profile.Mixed {
		return anySlot
	}
	return req.asksFor % len(req.run.slots)
}

// set adds a field at the end of the request, where it overrides however many of that name the client sent.
func (req *request) set(field string, value any) {
	body := req.outgoing.Body
	end := bytes.LastIndexByte(body, '}')
	if front := bytes.TrimSpace(body[:end]); len(front) > 1 {
		req.outgoing.Body = fmt.Appendf(slices.Clip(front), ",%q:%v}", field, value)
	}
}

// failed reports whether the request is known to have ended early, so that its slot may hold anything.
func (req *request) failed() bool { return isClosed(req.finished) && !req.outcome.Complete }

// outcomeSoFar has no counts until the request has ended.
func (req *request) outcomeSoFar() backend.Outcome {
	if isClosed(req.finished) {
		return req.outcome
	}
	return backend.NoCounts
}

// steerable reports whether the engine passes id_slot and cache_prompt on from this route.
func (req *request) steerable() bool { return req.path != pathMessages }

func (req *request) pin(slot int) {
	req.slot, req.pinned = slot, req.steerable()
	req.set("id_slot", slot)
}

func (req *request) Identity() backend.Identity { return req.run.identity }

func (req *request) Responding() { req.firstSeen.CompareAndSwap(0, int64(time.Since(req.admitted))) }

func (req *request) Finish(o backend.Outcome) backend.Reuse {
	r := req.run
	req.mu.Lock()
	if req.store && !req.settled {
		req.pending = append(req.pending, r.env.Store.ReserveSave())
	}
	req.mu.Unlock()
	req.outcome = o
	close(req.finished)
	if r.life.Err() != nil {
		req.drop()
	}
	if req.release != nil {
		req.release()
	}
	signal(r.slotFreed)
	signal(r.saveWanted)
	if o.CachedTokens >= 0 {
		if o.CachedTokens < req.promised-cache.DefaultBlockTokens {
			r.ramMisled.Store(true)
		}
		if o.Recomputed > cache.DefaultBlockTokens {
			r.stepWasted.Store(time.Now().UnixNano())
		}
		// What was prefilled in steps lies outside this request's time. Each step has been measured by itself.
		computed, took := o.PromptTokens-o.CachedTokens-req.prefilled, cmp.Or(time.Duration(req.firstSeen.Load()), o.Prefill)
		r.rates.ObservePrefill(r.env.Store, r.fingerprints, computed, took)
	}
	return req.reuse
}

// settle says that the request's KV is queued, or will never be.
func (req *request) settle() { req.end(false) }

// drop settles a request whose KV was wanted and is lost.
func (req *request) drop() { req.end(req.store) }

func (req *request) end(lost bool) {
	req.mu.Lock()
	defer req.mu.Unlock()
	if lost && !req.settled {
		req.run.env.Store.Dropped()
	}
	for _, done := range req.pending {
		done()
	}
	req.settled, req.pending = true, nil
}

// inherit takes over the save of a request whose prompt this one extends.
func (req *request) inherit(old *request) {
	req.mu.Lock()
	if !req.settled {
		req.pending = append(req.pending, req.run.env.Store.ReserveSave())
	}
	req.mu.Unlock()
	req.since, req.lasting = old.since, slices.Concat(old.lasting, req.lasting)
	old.settle()
}
