package fleet

import (
	"container/heap"
	"errors"
	"strconv"
	"time"

	"github.com/DataDog/sketches-go/ddsketch"

	"rekindle/cache"
	"rekindle/proxy/route"
)

var (
	epoch      = time.Unix(0, 0)
	errUntimed = errors.New(`a fleet's queues depend on when requests arrive; give each of the trace's requests a "timestamp"`)
)

// seconds stops at about 30 years, short of an overflow.
func seconds(s float64) time.Duration { return time.Duration(min(s, 1e9) * float64(time.Second)) }

type engine struct {
	route.Replica
	memory   *blocks
	queue    []*visit // the first is being prefilled
	requests int
	busy     time.Duration
}

// visit is one request's stay on an engine.
type visit struct {
	*prompt
	engine  *engine
	ticket  *route.Ticket // nil under round-robin
	arrived time.Time
	outcome route.Outcome

	next     time.Time // its first token or, once decoding, its end
	decoding bool
}

// fleet is one size of fleet under one way of routing.
type fleet struct {
	model    Model
	routing  string
	engines  []*engine
	replicas []route.Replica
	store    *blocks
	history  *cache.History
	router   *route.Router

	events               events
	requests             int
	remembered, restored int64
	ttft                 *ddsketch.DDSketch // ms
	lastFirstToken       time.Time
}

func newFleet(model Model, size int, routing string) *fleet {
	f := &fleet{model: model, routing: routing, store: newBlocks(float64(model.Store)), history: cache.NewHistory()}
	f.router = route.New(f.history)
	f.ttft, _ = ddsketch.NewDefaultDDSketch(0.005) // a valid accuracy
	for i := range size {
		replica := route.Replica{Name: strconv.Itoa(i)}
		if model.Store > 0 {
			replica.Fingerprint = "model"
		}
		f.replicas = append(f.replicas, replica)
		f.engines = append(f.engines, &engine{Replica: replica, memory: newBlocks(float64(model.Memory))})
	}
	return f
}

func (f *fleet) arrive(now time.Time, p *prompt) {
	for len(f.events) > 0 && !f.events[0].next.After(now) {
		f.step()
	}
	v := &visit{prompt: p, arrived: now, engine: f.engines[f.requests%len(f.engines)]}
	if f.routing == CacheAware {
		v.ticket = f.router.Route(now, route.Request{Hashes: p.cuts, Stream: true}, f.replicas)
		v.engine = f.engines[v.ticket.Replica]
	}
	f.requests++
	v.engine.requests++
	if v.engine.queue = append(v.engine.queue, v); len(v.engine.queue) == 1 {
		f.prefill(now, v)
	}
}

func (f *fleet) prefill(now time.Time, v *visit) {
	remembered := v.engine.memory.cached(v.prompt)
	cached := max(remembered, f.store.cached(v.prompt))
	v.engine.memory.keep(now, v.prompt)
	f.remembered += int64(remembered)
	f.restored += int64(cached - remembered)
	v.outcome = route.Outcome{
		PromptTokens: v.InputTokens, CachedTokens: cached, RestoredTokens: cached - remembered,
		Restore: seconds(float64(cached-remembered) / f.model.Restore),
	}
	took := v.outcome.Restore + seconds(float64(max(1, v.InputTokens-cached))/f.model.Prefill)
	v.engine.busy += took
	v.next = now.Add(took)
	heap.Push(&f.events, v)
}

// step takes the next first token or end of a reply.
func (f *fleet) step() {
	v := heap.Pop(&f.events).(*visit)
	now, e := v.next, v.engine
	if v.decoding {
		f.store.keep(now, v.prompt)
		if v.ticket != nil {
			f.history.Record(&cache.PrefixRecord{Backend: e.Name, Fingerprint: e.Fingerprint, At: now, Hashes: v.cuts})
			v.ticket.Done(now, v.outcome)
		}
		return
	}
	v.ticket.FirstToken(now)
	_ = f.ttft.Add(1000 * now.Sub(v.arrived).Seconds()) // any duration is in its range
	f.lastFirstToken = now
	v.decoding, v.next = true, now.Add(seconds(float64(v.OutputTokens)/f.model.Decode))
	heap.Push(&f.events, v)
	if e.queue = e.queue[1:]; len(e.queue) > 0 {
		f.prefill(now, e.queue[0])
	}
}

func (f *fleet) finish(promptTokens int64) Row {
	for len(f.events) > 0 {
		f.step()
	}
	var most engine
	var busy time.Duration
	for _, e := range f.engines {
		most.requests, most.busy, busy = max(most.requests, e.requests), max(most.busy, e.busy), busy+e.busy
	}
	n := float64(len(f.engines))
	row := Row{
		Replicas: len(f.engines), Routing: f.routing,
		MemoryHitRate: share(f.remembered, promptTokens), StoreHitRate: share(f.restored, promptTokens),
		PeakRequests: n * share(most.requests, f.requests), PeakWork: n * share(most.busy, busy),
		Utilization: share(busy, f.lastFirstToken.Sub(epoch)) / n,
	}
	if quantiles, err := f.ttft.GetValuesAtQuantiles([]float64{0.5, 0.95}); err == nil {
		row.TTFTMean, row.TTFTP50, row.TTFTP95 = f.ttft.GetSum()/f.ttft.GetCount(), quantiles[0], quantiles[1]
	}
	return row
}

type events []*visit

func (h events) Len() int           { return len(h) }
func (h events) Less(i, j int) bool { return h[i].next.Before(h[j].next) }
func (h events) Swap(i, j int)      { h[i], h[j] = h[j], h[i] }
func (h *events) Push(v any)        { *h = append(*h, v.(*visit)) }

func (h *events) Pop() any {
	v := (*h)[len(*h)-1]
	*h = (*h)[:len(*h)-1]
	return v
}
