// Package route chooses the replica that should give a request its first token
// soonest, from what each holds in memory, what the store can restore, and its
// queue. It knows no HTTP and reads no clock, so the proxy and the fleet
// simulation run the same code.
//
// Invariants: everything here is an estimate, and a wrong one costs time, never
// an answer. Sizes are bytes of prompt, so that no tokenizer is needed. Memory
// grows with the replicas and the requests in flight, not with the traffic.
package route

import (
	"cmp"
	"math"
	"sync"
	"time"

	"github.com/cespare/xxhash/v2"

	"rekindle/cache"
)

// A request's own wait is not all that a choice costs. These weights are shares
// of the time that a prefill of the same bytes takes.
const (
	// displacement is charged for bytes brought into an engine's memory: they
	// delay the requests behind them, and push out other prompts.
	displacement = 3
	// fullness is charged for the bytes that a replica has lately taken in, and the waits
	// that it has caused. In time they outweigh the cost of copying a common prefix to an idle replica.
	fullness = 1.0 / 8
	// latelyRequests is how many requests a replica, on average, "lately" covers.
	latelyRequests = 32
	// hintCredit is taken off the work on the replica that the client's hint points to.
	hintCredit = 0.25
	// doubt is the chance given to a prefix that has probably been evicted.
	// Sending it back now and then is how a capacity that was set too low is corrected.
	doubt = 0.1
)

// Once hotRequests in flight on a replica use one prefix, more of them go there
// only while it has under hotShare times the mean number in flight.
const (
	hotRequests = 4
	hotShare    = 1.25
)

// Replica is one engine that serves the request's model.
type Replica struct {
	Name        string // as in the prefix records
	Run         string // changes when the engine restarts; empty if that shows only in each request
	Fingerprint string // empty if it cannot restore from the store
	// Excluded keeps the request away. What the replica has saved still counts.
	Excluded bool
}

// Request is what a choice depends on.
type Request struct {
	Hashes []cache.PrefixHash
	Hint   string // requests with one hint lean towards one replica
	Stream bool   // its first token will be seen
}

// Router is safe for concurrent use.
type Router struct {
	history *cache.History

	mu      sync.Mutex
	engines map[string]*engine
	options []option // scratch for Route
}

// New returns a router that reads these prefix records. Its caller writes them.
func New(history *cache.History) *Router {
	return &Router{history: history, engines: map[string]*engine{}}
}

// option is one replica, as it stands for one request.
type option struct {
	*engine
	index int
	// served counts the leading cuts that this run has served, and held those
	// that it should still have, or is working on.
	served, held int
	stored       int // leading cuts that it could restore
	hot          bool
}

// Route takes a request for the best replica, or returns nil if all are excluded.
// The ticket must be closed with Done.
func (r *Router) Route(now time.Time, req Request, replicas []Replica) *Ticket {
	r.mu.Lock()
	defer r.mu.Unlock()
	options := r.survey(req.Hashes, replicas)
	if len(options) == 0 {
		return nil
	}
	usual, inFlight, emptiest := usualPace(now, options), 0, math.Inf(1)
	for _, o := range options {
		o.lately *= 1 - 1/(latelyRequests*float64(len(options)))
		inFlight, emptiest = inFlight+o.inFlight, min(emptiest, o.lately)
	}
	crowded := hotShare * float64(inFlight) / float64(len(options))
	hinted := favourite(req.Hint, options)

	var best *option
	lowest := math.Inf(1)
	for i := range options {
		o := &options[i]
		if o.hot && float64(o.inFlight) > crowded { // never all of them: one is at or below the mean
			continue
		}
		work, brought := o.work(req.Hashes, o.pace.or(now, usual))
		cost := work + displacement*brought*usual.prefill
		if o.engine == hinted {
			cost *= 1 - hintCredit
		} else {
			cost += fullness * (o.lately - emptiest) * usual.prefill
		}
		cost += o.wait(now)
		if best == nil || cmp.Or(cmp.Compare(cost, lowest), o.inFlight-best.inFlight, o.lastTaken.Compare(best.lastTaken)) < 0 {
			best, lowest = o, cost
		}
	}
	return r.issue(now, req, best, best.pace.or(now, usual))
}

// survey looks the prompt up on every replica, and returns those that may be chosen.
func (r *Router) survey(cuts []cache.PrefixHash, replicas []Replica) []option {
	var saved savedPrefixes
	saved.add(r.history.Deepest(cache.SharedBackend, cuts, always))
	options, common := r.options[:0], 0
	for i, replica := range replicas {
		known, last := r.deepest(replica.Name, cuts, common)
		common = known
		if saved.add(known, last); replica.Excluded {
			continue
		}
		o := option{engine: r.engine(replica), index: i, served: known}
		if known > 0 && !o.memory.covers(last) {
			o.served, last = r.history.Deepest(replica.Name, cuts[:known], o.memory.covers)
		}
		o.held = o.served
		if o.served > 0 && !o.memory.holds(last) {
			o.held, _ = r.history.Deepest(replica.Name, cuts[:o.served], o.memory.holds)
		}
		o.held = o.working.extend(cuts, o.held)
		o.hot = o.held > 0 && o.working[cuts[o.held-1].Key] >= hotRequests
		options = append(options, o)
	}
	for i := range options {
		options[i].stored = saved.depth(replicas[options[i].index].Fingerprint)
	}
	r.options = options
	return options
}

func always(*cache.PrefixRecord) bool { return true }

// deepest is History.Deepest, trying a guess first: most replicas know the same few cuts of a prompt.
func (r *Router) deepest(replica string, cuts []cache.PrefixHash, guess int) (int, *cache.PrefixRecord) {
	from, to := max(guess-1, 0), min(guess+1, len(cuts))
	if n, last := r.history.Deepest(replica, cuts[from:to], always); from+n == guess {
		return guess, last
	}
	return r.history.Deepest(replica, cuts, always)
}

// work gives the seconds of restore and prefill that the prompt needs here, and the bytes that it brings into memory.
func (o *option) work(cuts []cache.PrefixHash, p rates) (seconds, brought float64) {
	bytes := func(n int) float64 { return float64(cache.PrefixBytes(cuts[:n])) }
	held := bytes(o.held)
	held += doubt * max(0, bytes(o.served)-held)
	brought = bytes(len(cuts)) - held
	restored := p.yield * max(0, bytes(o.stored)-held)
	return restored*p.restore + (brought-restored)*p.prefill, brought
}

// savedPrefixes holds the longest prefix that the store was given, for each fingerprint.
type savedPrefixes []savedPrefix

type savedPrefix struct {
	fingerprint string
	cuts        int
}

func (s *savedPrefixes) add(cuts int, by *cache.PrefixRecord) {
	if cuts > 0 && !by.Volatile && by.Fingerprint != "" && cuts > s.depth(by.Fingerprint) {
		*s = append(*s, savedPrefix{by.Fingerprint, cuts})
	}
}

func (s savedPrefixes) depth(fingerprint string) (cuts int) {
	for _, p := range s {
		if p.fingerprint == fingerprint {
			cuts = p.cuts
		}
	}
	return cuts
}

// favourite is chosen by rendezvous hashing: proxies agree on it with no talk,
// and a replica that comes or goes moves only its own share of the hints.
func favourite(hint string, options []option) (chosen *engine) {
	if hint == "" {
		return nil
	}
	const golden = 0x9E3779B97F4A7C15
	key, highest := xxhash.Sum64String(hint), uint64(0)
	for _, o := range options {
		score := (key ^ o.nameHash) * golden
		score = (score ^ score>>32) * golden
		if score >= highest {
			chosen, highest = o.engine, score
		}
	}
	return chosen
}

// Forget notes that a replica's memory has been emptied.
func (r *Router) Forget(now time.Time, replica Replica) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.engine(replica).memory.emptied = now
}

// Drop lets go of what was learned of a replica that has left.
func (r *Router) Drop(name string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.engines, name)
}

// engine begins anew with each run: a restart may bring other flags or another model.
func (r *Router) engine(replica Replica) *engine {
	e := r.engines[replica.Name]
	if e == nil || e.memory.run != replica.Run {
		e = &engine{name: replica.Name, nameHash: xxhash.Sum64String(replica.Name), memory: memory{run: replica.Run}, working: prefixCounts{}}
		r.engines[replica.Name] = e
	}
	return e
}
