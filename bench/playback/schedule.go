package playback

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"rekindle/bench/trace"
)

// The window holds the requests that are waiting or in flight. One that is due
// while it is full goes late, and its TTFT shows that.
const (
	// MaxConcurrency is the most requests in the window.
	MaxConcurrency = 4096
	windowBytes    = 64 << 20
)

// schedule decides when each request goes. One goroutine runs it.
type schedule struct {
	*player
	next  func() (trace.Request, error, bool)
	tally *tally

	read      int // requests taken from the trace
	exhausted bool
	waiting   []*job // in the trace's order
	flying    int
	bytes     int
	tips      map[uint64]*job
	ended     chan *job

	start time.Time // of the trace's clock
	timed bool
}

func (s *schedule) run(ctx context.Context) error {
	ctx, cancel := context.WithCancel(ctx)
	defer func() {
		cancel()
		for ; s.flying > 0; s.flying-- {
			<-s.ended
		}
	}()
	for {
		if err := s.fill(ctx); err != nil {
			return err
		}
		if len(s.waiting)+s.flying == 0 {
			if s.exhausted {
				return nil
			}
			if err := s.restart(ctx); err != nil {
				return err
			}
			continue
		}
		select {
		case <-s.dispatch(ctx):
		case j := <-s.ended:
			if s.flying--; ctx.Err() == nil {
				s.finish(j)
			}
		case <-ctx.Done():
		}
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
	}
}

// fill reads until the window is full, a restart is next, or a request could go but for its time or for room.
func (s *schedule) fill(ctx context.Context) error {
	for s.wantsMore() {
		req, err, ok := s.next()
		if s.exhausted = !ok; s.exhausted || err != nil {
			return err
		}
		if s.read == 0 {
			if err := s.prepare(ctx, req); err != nil {
				return err
			}
			s.start, s.timed = time.Now(), req.Timed && s.Speed > 0
		}
		s.read++
		s.admit(&job{Request: req, number: s.read})
	}
	return nil
}

func (s *schedule) wantsMore() bool {
	if s.exhausted || s.restartWith != nil && s.read == s.RestartAfter {
		return false
	}
	if len(s.waiting) == 0 {
		return s.flying < MaxConcurrency
	}
	last := s.waiting[len(s.waiting)-1]
	blocked := last.after != nil && !last.after.done
	return blocked && !s.dueAt(last).After(time.Now()) && len(s.waiting)+s.flying < MaxConcurrency && s.bytes < windowBytes
}

// admit links a request to its previous turn. A turn has one next turn, so
// requests that only share a system prompt do not queue behind each other.
func (s *schedule) admit(j *job) {
	for _, name := range slices.Backward(j.Follows) {
		if j.after = s.tips[name]; j.after != nil {
			delete(s.tips, name)
			break
		}
	}
	if j.Tip != 0 {
		s.tips[j.Tip] = j
	}
	s.waiting, s.bytes = append(s.waiting, j), s.bytes+j.Size()
}

func (s *schedule) dueAt(j *job) time.Time {
	if !s.timed {
		return s.start
	}
	const century = 100 * 365 * 24 * float64(time.Hour)
	return s.start.Add(time.Duration(min(float64(j.At)/s.Speed, century)))
}

// dispatch sends what may go, and returns a channel that fires when more may.
func (s *schedule) dispatch(ctx context.Context) <-chan time.Time {
	room := cmp.Or(s.Concurrency, 1)
	if s.timed {
		room = cmp.Or(s.Concurrency, MaxConcurrency)
	}
	var again <-chan time.Time
	s.waiting = slices.DeleteFunc(s.waiting, func(j *job) bool {
		if wait := time.Until(s.dueAt(j)); wait > 0 && again == nil {
			again = time.After(wait)
		}
		if again != nil || s.flying == room || j.after != nil && !j.after.done {
			return false
		}
		if j.after = nil; s.timed {
			j.due = s.dueAt(j)
		}
		s.flying++
		go func() {
			s.send(ctx, j)
			s.ended <- j
		}()
		return true
	})
	if s.wantsMore() {
		return time.After(0)
	}
	return again
}

func (s *schedule) finish(j *job) {
	j.done, s.bytes = true, s.bytes-j.Size()
	if s.tips[j.Tip] == j {
		delete(s.tips, j.Tip)
	}
	s.tally.add(j, time.Since(s.start))
	if s.Progress != nil {
		s.Progress(s.tally.requests)
	}
}

func (s *schedule) restart(ctx context.Context) error {
	began := time.Now()
	if err := s.restartWith(ctx); err != nil {
		return fmt.Errorf("the restart failed: %w", err)
	}
	s.restartWith, s.start = nil, s.start.Add(time.Since(began))
	return nil
}
