package placement

import "time"

// A copy moves the whole slot while the engine stands still, however little of it is new. So a turn is not
// copied at once: its next turn may be about to come, and one copy then serves both.
const (
	// restCopies is how long a slot rests before it is copied, as a multiple of the copy's time.
	restCopies = 4
	leastRest  = 20 * time.Millisecond
	// A copy that a request can cancel is in nobody's way, so it may start sooner.
	mostRestIfCancellable, mostRest = 5 * time.Second, 30 * time.Second
	// worthCopies bounds what kill -9 can lose in a loop that never rests: the
	// prefill that takes as long as so many copies. Such a loop spends 3% of its time on them.
	worthCopies = 32
)

// Unsaved is a finished turn in an idle slot, with the earlier turns that it has carried.
type Unsaved struct {
	Prefill     time.Duration // what computing it again would take
	CopyTime    time.Duration
	Cancellable bool
	// SleepsAfter is how long the engine keeps its memory without a request; 0 is for ever.
	SleepsAfter time.Duration
}

// Due reports whether the copy has earned its time, so that even the next turn must wait for it.
func (u Unsaved) Due() bool { return u.Prefill >= worthCopies*u.CopyTime }

// Rest is how long after its end the turn is copied, unless something needs that sooner.
func (u Unsaved) Rest() time.Duration {
	most := mostRest
	if u.Cancellable {
		most = mostRestIfCancellable
	}
	if u.SleepsAfter > 0 {
		most = min(most, u.SleepsAfter/2)
	}
	return min(max(restCopies*u.CopyTime, leastRest), most)
}
