package route

import (
	"math"
	"sort"
	"time"

	"rekindle/cache"
)

const (
	// Ages are told apart to a quarter of a doubling, up to a TiB.
	binsPerDoubling = 4
	ageBins         = 40 * binsPerDoubling
	maxIntakes      = 1024
)

// memory estimates which prefixes an engine still holds. No engine reports its
// capacity, but all evict the old to admit the new. So a prefix's age is the
// bytes admitted since its last use, and the engine's cached counts show at
// what age prefixes are gone. Until one is, all are taken to be there.
type memory struct {
	run     string
	emptied time.Time

	intakes  []intake
	votes    [ageBins]float64 // by age: hits less misses, the older fading
	capacity float64          // the age at which a prefix is gone; 0 is unknown
	horizon  time.Time        // the last use of a prefix of that age
}

// intake is the total of bytes admitted up to a time.
type intake struct {
	at    time.Time
	total float64
}

// covers reports whether a serving was this run's, and so may still be in memory.
func (m *memory) covers(s *cache.PrefixRecord) bool {
	return (m.run == "" || s.Run == m.run) && !s.At.Before(m.emptied)
}

func (m *memory) holds(s *cache.PrefixRecord) bool { return m.covers(s) && !s.At.Before(m.horizon) }

// total is the sum of the first n intakes.
func (m *memory) total(n int) float64 {
	if n == 0 {
		return 0
	}
	return m.intakes[n-1].total
}

func (m *memory) age(lastUse time.Time) float64 {
	before := sort.Search(len(m.intakes), func(i int) bool { return m.intakes[i].at.After(lastUse) })
	return m.total(len(m.intakes)) - m.total(before)
}

func (m *memory) admit(now time.Time, bytes float64) {
	if len(m.intakes) == maxIntakes { // the older half keeps every second entry
		for i := range maxIntakes / 4 {
			m.intakes[i] = m.intakes[2*i+1]
		}
		m.intakes = append(m.intakes[:maxIntakes/4], m.intakes[maxIntakes/2:]...)
	}
	m.intakes = append(m.intakes, intake{now, m.total(len(m.intakes)) + bytes})
	m.placeHorizon()
}

func (m *memory) placeHorizon() {
	m.horizon = time.Time{}
	if gone := m.total(len(m.intakes)) - m.capacity; m.capacity > 0 && gone >= 0 {
		at := sort.Search(len(m.intakes)-1, func(i int) bool { return m.intakes[i].total > gone })
		m.horizon = m.intakes[at].at
	}
}

// trial is a stretch of a prompt whose last use is known, so that the engine's count says whether it lasted.
type trial struct {
	from, to int // bytes
	age      float64
}

// trialOf takes the oldest stretch, the last, of the cuts that this run has served.
func (r *Router) trialOf(e *engine, served []cache.PrefixHash) trial {
	n, last := r.history.Deepest(e.name, served, e.memory.covers)
	if n == 0 || e.working[served[n-1].Key] > 0 {
		return trial{}
	}
	newer, _ := r.history.Deepest(e.name, served[:n], func(s *cache.PrefixRecord) bool { return s.At.After(last.At) })
	newer = e.working.extend(served[:n], newer)
	return trial{cache.PrefixBytes(served[:newer]), cache.PrefixBytes(served[:n]), e.memory.age(last.At)}
}

// judge counts a trial, and moves the capacity to the age that best parts the hits from the misses.
func (m *memory) judge(t trial, remembered float64) {
	const (
		fade = 0.98
		// Bytes become tokens only roughly, and engines cache whole blocks.
		minBytes, minShare = 512, 4
	)
	if stretch := t.to - t.from; stretch < minBytes || minShare*stretch < t.to {
		return
	}
	vote := 1.0
	if 2*remembered < float64(t.from+t.to) {
		vote = -1
	}
	m.votes[min(int(binsPerDoubling*math.Log2(1+t.age)), ageBins-1)] += vote
	kept, sum, best := 0, 0.0, 0.0
	for bin := range m.votes {
		m.votes[bin] *= fade
		sum += m.votes[bin]
		if sum >= best {
			kept, best = bin+1, sum
		}
	}
	m.capacity = 0
	if kept < ageBins {
		m.capacity = math.Exp2(float64(kept) / binsPerDoubling)
	}
	m.placeHorizon()
}
