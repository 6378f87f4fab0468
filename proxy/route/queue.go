package route

import (
	"sort"
	"time"

	"rekindle/cache"
)

// engine is what the router knows of one run of a replica. The router's lock guards it.
type engine struct {
	name     string
	nameHash uint64
	memory   memory
	pace     pace

	inFlight  int
	working   prefixCounts // of the requests in flight, which have no prefix record yet
	lately    float64      // bytes taken in, and waits as the bytes that would take as long; it fades
	lastTaken time.Time

	// A stream leaves its backlog at its first token. Other requests show nothing until they end.
	streams, others backlog
	lastFirstToken  time.Time
}

// wait is how many seconds a new request would spend behind those in flight.
func (e *engine) wait(now time.Time) float64 {
	return e.prefillsAhead(now) + float64(e.inFlight)*max(0, e.pace.crowding.or(now, 0))
}

func (e *engine) prefillsAhead(now time.Time) float64 {
	// An engine that is late by some time is expected to need as long again.
	return e.streams.left(now).Abs().Seconds() + max(0, e.others.left(now)).Seconds()
}

// backlog is prefill that has been sent and not seen to end.
type backlog struct {
	requests int
	work     time.Duration
	due      time.Time
}

func (b *backlog) left(now time.Time) time.Duration {
	if b.requests == 0 {
		return 0
	}
	return b.due.Sub(now)
}

func (b *backlog) add(now time.Time, work time.Duration) {
	b.due = now.Add(max(0, b.left(now)) + work)
	b.requests++
	b.work += work
}

func (b *backlog) remove(now time.Time, work time.Duration) {
	b.requests--
	b.work -= work
	b.due = now.Add(min(b.left(now), b.work))
}

// prefixCounts counts requests by the cuts that they have.
type prefixCounts map[uint64]int

func (c prefixCounts) add(cuts []cache.PrefixHash, n int) {
	for i, cut := range cuts {
		if i > 0 && cut.Key == cuts[i-1].Key { // an empty part repeats a key
			continue
		}
		c[cut.Key] += n
		if c[cut.Key] == 0 {
			delete(c, cut.Key)
		}
	}
}

// extend returns how many leading cuts are counted, or from if that is more.
func (c prefixCounts) extend(cuts []cache.PrefixHash, from int) int {
	if from == len(cuts) || c[cuts[from].Key] == 0 {
		return from
	}
	return from + sort.Search(len(cuts)-from, func(i int) bool { return c[cuts[from+i].Key] == 0 })
}
