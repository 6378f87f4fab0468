package recompute

import (
	"cmp"
	"context"
	"errors"
	"time"

	"rekindle/backend"
	"rekindle/cache"
	"rekindle/proxy/internal/pool"
)

const (
	// The work waits for a pause of leastQuiet. That doubles whenever a turn gets no further than the last, up to restedAfter.
	leastQuiet = time.Second
	// restedAfter is the pause from which no client is expected at any moment.
	restedAfter = 30 * time.Second
	// patience is how long work that finds no such pause counts as pending.
	patience = 2 * time.Minute
	// longestTurn is how often the work stops by itself, to be saved and to pay for its time.
	longestTurn = 2 * time.Minute
	pollEvery   = 100 * time.Millisecond
	// After so many failures a prompt is left alone until the proxy restarts: it may be what makes the engine crash.
	maxFailures = 3
	// maxUnused bounds the prompts whose tokens are held until a request uses them.
	maxUnused = 64
)

var errNoEngine = errors.New("no backend has the model now")

// job is the work for one model, as one look at the store has found it.
type job struct {
	planner *Planner
	first   Engine
	model   cache.Model
	earlier []cache.Model
	version int64
	cancel  context.CancelFunc
	listed  chan struct{} // closed once queue is set
	settle  func()        // ends its count as a pending save

	queue []cache.Outdated // the planner's mu guards it
}

// run reports whether it got through all that it may do.
func (j *job) run(ctx context.Context) (finished bool) {
	p := j.planner
	queue := p.store.Outdated(j.model, j.first.Usable)
	j.setQueue(queue)
	close(j.listed)
	if w := j.waiting(queue, nil); w != (Waiting{}) {
		p.log.Info(w.After(queue[0].Changes), "model", j.model.Label)
	}
	for i, o := range queue {
		if o.Pin == "" && p.store.RecomputeCredit(j.model) == 0 {
			p.log.Info("recomputing stops until a request uses what has been recomputed", "model", j.model.Label, "left", len(queue)-i)
			break
		}
		if j.version != p.store.OutdatedVersion() || !j.recompute(ctx, o) {
			return false
		}
		j.setQueue(queue[i+1:])
	}
	return true
}

func (j *job) setQueue(queue []cache.Outdated) {
	j.planner.mu.Lock()
	defer j.planner.mu.Unlock()
	j.queue = queue
}

// recompute takes turns at one prompt until that is settled. It returns false if the job has to end first.
func (j *job) recompute(ctx context.Context, o cache.Outdated) bool {
	p, key := j.planner, promptKey{j.first.Fingerprint, o.Pin, len(o.Tokens)}
	if p.addFailures(key, 0) >= maxFailures {
		return true
	}
	work := o.Begin(ctx)
	defer work.Close(p.life)
	var done backend.Prefill
	for quiet, advanced := leastQuiet, time.Now(); work.Wanted(); {
		turn, began, err := j.takeTurn(ctx, work, quiet)
		goOn, pause := turn.To <= turn.From || work.Worked(began), pollEvery
		p.addFigures(o.Tenant, Figures{Tokens: int64(max(turn.To-turn.From, 0))})
		if done.To == 0 {
			done.From = turn.From
		}
		if turn.To > done.To {
			done.To, quiet, advanced = turn.To, leastQuiet, time.Now()
		} else if !began.IsZero() {
			pause, quiet = quiet, min(2*quiet, restedAfter)
		}
		switch _, refused := errors.AsType[backend.Refusal](err); {
		case ctx.Err() != nil || errors.Is(err, errNoEngine):
			return false
		case err == nil || refused || !errors.Is(err, backend.ErrNotIdle) && p.addFailures(key, 1) >= maxFailures:
			return j.finish(ctx, work, done, err)
		case !goOn:
			return true
		case time.Since(advanced) > patience:
			j.settle()
		}
		if backend.Sleep(ctx, pause) != nil {
			return false
		}
	}
	// The last turn may have been interrupted just at its end.
	return done.To == 0 || o.Pin != "" || j.finish(ctx, work, done, nil)
}

// takeTurn works on the first replica that is idle, until a request comes. began is zero if none was idle.
// That and any interruption give backend.ErrNotIdle.
func (j *job) takeTurn(ctx context.Context, work *cache.Recomputation, quiet time.Duration) (turn backend.Prefill, began time.Time, err error) {
	p, result := j.planner, errNoEngine
	for _, e := range p.backends.Engines() {
		if e.Fingerprint != j.first.Fingerprint {
			continue
		}
		err := p.backends.WhileIdle(ctx, e.Backend, func(idle context.Context) (err error) {
			idleFor := p.idleFor(e.Backend)
			if idleFor < quiet || p.backends.HasOtherWork(e.Backend) {
				return backend.ErrNotIdle
			}
			began = time.Now()
			j.countAsPending()
			limited, cancel := context.WithTimeout(idle, longestTurn)
			defer cancel()
			turn, err = e.Compute(limited, backend.Recomputation{ID: work.ID, Outdated: work.Outdated, Rested: idleFor >= restedAfter})
			if idle.Err() != nil && ctx.Err() == nil {
				p.noteBusy(e.Backend)
			}
			if limited.Err() != nil {
				return backend.ErrNotIdle
			}
			return err
		})
		if !began.IsZero() {
			return turn, began, err
		}
		if errors.Is(err, pool.ErrBusy) {
			p.noteBusy(e.Backend)
		}
		if !errors.Is(err, pool.ErrNotRunning) {
			result = backend.ErrNotIdle
		}
	}
	return turn, began, result
}

// countAsPending undoes a settle, and leaves no gap if there was none.
func (j *job) countAsPending() {
	earlier := j.settle
	j.settle = j.planner.store.ReserveSave()
	earlier()
}

// finish returns false if the job has to end.
func (j *job) finish(ctx context.Context, work *cache.Recomputation, done backend.Prefill, failure error) bool {
	p := j.planner
	failure = cmp.Or(failure, work.Finish(ctx))
	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case ctx.Err() != nil:
		return false
	case failure != nil:
		p.count(work.Tenant, Figures{Failed: 1})
		p.log.Warn("a prompt was not recomputed", "model", j.model.Label, "pin", work.Pin, "tokens", len(work.Tokens), "cause", failure)
		return true
	case work.Pin != "":
		p.count(work.Tenant, Figures{Pins: 1})
	default:
		p.count(work.Tenant, Figures{Conversations: 1})
	}
	if done.To > done.From {
		p.unused = append(p.unused[max(len(p.unused)+1-maxUnused, 0):], &result{work.Outdated, j.model, done.From})
	}
	return true
}

// promptKey tells prompts apart well enough to count their failures, and holds nothing that a purge would have to remove.
type promptKey struct {
	fingerprint, pin string
	tokens           int
}

func (p *Planner) addFailures(key promptKey, n int) (total int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if n > 0 {
		p.failures[key] += n
	}
	return p.failures[key]
}
