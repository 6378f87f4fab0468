package demand

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"
)

// These tests run on synctest's clock, so their times are exact.
const (
	startTakes   = 10 * time.Second
	stopTakes    = time.Second
	startTimeout = 5 * time.Minute
)

// gpu is a group whose fake engines fail the test if two run at once, or if one is stopped under a request.
type gpu struct {
	*testing.T
	group   *Group
	began   time.Time
	clients sync.WaitGroup

	mu     sync.Mutex
	loaded *engine
	starts []string
}

type engine struct {
	*Member
	gpu      *gpu
	name     string
	idle     time.Duration
	takes    time.Duration
	broken   error
	crash    chan error
	requests int
}

func onGPU(t *testing.T, test func(g *gpu, a, b, c *engine)) {
	synctest.Test(t, func(t *testing.T) {
		g := &gpu{T: t, group: NewGroup(func() time.Duration { return startTimeout }), began: time.Now()}
		var all []*engine
		for _, name := range []string{"a", "b", "c"} {
			e := &engine{gpu: g, name: name, takes: startTakes, crash: make(chan error)}
			e.Member, all = g.group.Add(e), append(all, e)
			defer e.Remove()
		}
		test(g, all[0], all[1], all[2])
		g.clients.Wait()
	})
}

func (e *engine) IdleTimeout() time.Duration { return e.idle }

func (e *engine) Run(ctx context.Context, up func()) error {
	g := e.gpu
	g.locked(func() {
		if g.loaded != nil {
			g.Errorf("%s was started beside %s", e.name, g.loaded.name)
		}
		g.loaded, g.starts = e, append(g.starts, e.name)
	})
	defer g.locked(func() { g.loaded = nil })
	select {
	case <-time.After(e.takes):
		if e.broken != nil {
			return e.broken
		}
		up()
	case <-ctx.Done():
	}
	select {
	case err := <-e.crash:
		return err
	case <-ctx.Done():
	}
	g.locked(func() {
		if e.requests > 0 {
			g.Errorf("%s was stopped under a request", e.name)
		}
	})
	time.Sleep(stopTakes)
	return nil
}

func (g *gpu) locked(do func()) {
	g.mu.Lock()
	defer g.mu.Unlock()
	do()
}

// ask is one request whose reply takes this long. It returns how long it waited.
func (e *engine) ask(ctx context.Context, reply time.Duration) (time.Duration, error) {
	began := time.Now()
	leave, err := e.Enter(ctx)
	waited := time.Since(began)
	if err != nil {
		return waited, err
	}
	defer leave()
	e.gpu.locked(func() {
		if e.gpu.loaded != e {
			e.gpu.Errorf("a request for %s went in while that was not loaded", e.name)
		}
		e.requests++
	})
	time.Sleep(reply)
	e.gpu.locked(func() { e.requests-- })
	return waited, nil
}

func (e *engine) want(reply, wait time.Duration, err error) {
	e.gpu.Helper()
	if waited, got := e.ask(context.Background(), reply); waited != wait || !errors.Is(got, err) {
		e.gpu.Errorf("a request for %s waited %s and got %v, want %s and %v", e.name, waited, got, wait, err)
	}
}

// client runs do in the background, and returns once it waits for something.
func (g *gpu) client(do func()) {
	g.clients.Go(do)
	synctest.Wait()
}

func (g *gpu) wantStarts(want string) {
	g.Helper()
	g.clients.Wait()
	g.locked(func() {
		if got := strings.Join(g.starts, ""); got != want {
			g.Errorf("the starts were %q, want %q", got, want)
		}
	})
}

func (e *engine) wantState(want State) {
	e.gpu.Helper()
	synctest.Wait()
	if got, err := e.State(); got != want || (err != nil) != (want == Down) {
		e.gpu.Errorf("%s is %s (%v), want %s", e.name, got, err, want)
	}
}

func TestAUserWhoChangesTheModelWaitsOnlyForTheStopAndTheStart(t *testing.T) {
	onGPU(t, func(g *gpu, a, b, _ *engine) {
		a.wantState(Stopped)
		a.want(time.Second, startTakes, nil)
		a.want(time.Second, 0, nil)
		b.want(time.Second, stopTakes+startTakes, nil)
		a.wantState(Stopped)
		b.wantState(Running)
		g.wantStarts("ab")
	})
}

func TestWaitingRequestsGoInByModelInTheOrderOfTheOldest(t *testing.T) {
	onGPU(t, func(g *gpu, a, b, c *engine) {
		const reply, turn = time.Minute, startTakes + time.Minute + stopTakes
		waits := map[*engine]time.Duration{a: startTakes, c: turn + startTakes, b: 2*turn + startTakes}
		for _, e := range []*engine{a, c, b, a, b, c, a, b} {
			g.client(func() { e.want(reply, waits[e], nil) })
		}
		g.wantStarts("acb")
	})
}

func TestAModelThatIsNeverIdleMakesWayAfterItsTurn(t *testing.T) {
	onGPU(t, func(g *gpu, a, b, _ *engine) {
		a.want(time.Hour, startTakes, nil)
		for i := range 100 {
			if i == 10 { // the last reply that went in before it has 4 s to go
				g.client(func() { b.want(time.Second, 4*time.Second+stopTakes+startTakes, nil) })
			}
			g.client(func() {
				if _, err := a.ask(g.Context(), 5*time.Second); err != nil {
					t.Error(err)
				}
			})
			time.Sleep(time.Second)
		}
		g.wantStarts("aba")
	})
}

func TestTwoAgentsEachGetManyRequestsForOneStart(t *testing.T) {
	onGPU(t, func(g *gpu, a, b, _ *engine) {
		const requests = 60
		for _, e := range []*engine{a, b} {
			g.client(func() {
				for range requests {
					if waited, err := e.ask(g.Context(), time.Second); err != nil || waited > time.Minute {
						t.Errorf("waited %s: %v", waited, err)
					}
					time.Sleep(100 * time.Millisecond) // a tool call
				}
			})
		}
		g.wantStarts("abababab")
	})
}

func TestAFailedStartFailsOnlyItsOwnWaiters(t *testing.T) {
	onGPU(t, func(g *gpu, a, b, _ *engine) {
		a.broken = errors.New("no such file")
		g.client(func() { a.want(0, startTakes, StartError{a.broken}) })
		g.client(func() { b.want(0, 2*startTakes, nil) })
		g.client(func() { a.want(0, startTakes, StartError{a.broken}) })
		g.wantStarts("ab")
		a.wantState(Down)
		a.broken = nil
		a.want(0, stopTakes+startTakes, nil)
		a.wantState(Running)
	})
}

func TestRetriesOfABrokenModelDoNotKeepStoppingAWorkingOne(t *testing.T) {
	onGPU(t, func(g *gpu, a, b, _ *engine) {
		a.broken, b.takes = errors.New("no such file"), time.Second
		a.want(0, startTakes, StartError{a.broken})
		a.want(0, startTakes, StartError{a.broken})
		b.want(0, b.takes, nil)
		a.want(0, 0, StartError{a.broken})
		g.wantStarts("aab")
		time.Sleep(maxBackoff)
		a.broken = nil
		a.want(0, stopTakes+startTakes, nil)
	})
}

func TestAStartThatHangsMakesWayAtTheTimeoutThoughRequestsKeepComing(t *testing.T) {
	onGPU(t, func(g *gpu, a, b, _ *engine) {
		a.takes = time.Hour
		g.client(func() { a.want(0, startTimeout, ErrSlowStart) })
		g.client(func() { b.want(0, startTimeout+stopTakes+startTakes, nil) })
		time.Sleep(startTimeout - time.Second)
		a.want(0, time.Second, ErrSlowStart)
		g.wantStarts("ab")
		a.wantState(Down)
	})
}

func TestASlowStartGoesOnWhileItIsInNobodysWay(t *testing.T) {
	onGPU(t, func(g *gpu, a, _, _ *engine) {
		a.takes = startTimeout + time.Minute
		a.want(0, startTimeout, ErrSlowStart)
		a.wantState(Starting)
		a.want(0, time.Minute, nil)
		g.wantStarts("a")
	})
}

func TestTheTimeoutCountsAnewForEachEngineAhead(t *testing.T) {
	onGPU(t, func(g *gpu, a, b, c *engine) {
		const slow = startTimeout - time.Minute
		for i, e := range []*engine{a, b, c} {
			e.takes = slow
			g.client(func() { e.want(slow, slow+time.Duration(i)*(2*slow+stopTakes), nil) })
		}
	})
}

func TestAStreamThatNeverEndsIsNotCutAndHoldsNobodyForEver(t *testing.T) {
	onGPU(t, func(g *gpu, a, b, _ *engine) {
		g.client(func() { a.want(24*time.Hour, startTakes, nil) })
		time.Sleep(time.Hour)
		g.client(func() { b.want(0, startTimeout, ErrGroupBusy) })
		time.Sleep(time.Minute)
		g.client(func() { b.want(0, startTimeout, ErrGroupBusy) })
		time.Sleep(time.Minute)
		g.client(func() { a.want(0, startTimeout-time.Minute, nil) })
		time.Sleep(time.Minute)
		g.client(func() { b.want(0, startTimeout, ErrGroupBusy) })
		g.wantStarts("a")
	})
}

func TestAClientThatGivesUpCausesNoSwapAndHoldsNobodyUp(t *testing.T) {
	onGPU(t, func(g *gpu, a, b, c *engine) {
		giveUp := func(e *engine) {
			ctx, cancel := context.WithTimeout(g.Context(), 3*time.Second)
			defer cancel()
			if _, err := e.ask(ctx, 0); !errors.Is(err, context.DeadlineExceeded) {
				t.Error(err)
			}
		}
		g.client(func() { giveUp(c) })
		g.client(func() { a.want(time.Hour, 3*time.Second+stopTakes+startTakes, nil) })
		time.Sleep(10 * time.Minute)
		g.client(func() { giveUp(b) })
		a.want(0, 3*time.Second, nil)
		g.wantStarts("ca")
		c.wantState(Stopped)
	})
}

func TestOnlyRequestsPutOffTheIdleTimeout(t *testing.T) {
	onGPU(t, func(g *gpu, a, _, _ *engine) {
		a.idle = time.Minute
		a.want(time.Hour, startTakes, nil)
		time.Sleep(50 * time.Second)
		a.want(0, 0, nil)
		lastUsed := time.Now()
		time.Sleep(50 * time.Second)
		a.TryEnter(true)()
		ctx, leave := a.Visit(g.Context())
		<-ctx.Done()
		if idle := time.Since(lastUsed); idle != a.idle {
			t.Errorf("it was stopped after %s", idle)
		}
		leave()
		a.wantState(Stopping)
		a.want(0, stopTakes+startTakes, nil)
		g.wantStarts("aa")
	})
}

func TestAVisitStartsNothingAndMakesWayAtOnce(t *testing.T) {
	onGPU(t, func(g *gpu, a, b, _ *engine) {
		if _, leave := a.Visit(g.Context()); leave != nil || a.TryEnter(true) != nil {
			t.Fatal("a stopped engine let someone in")
		}
		a.want(0, startTakes, nil)
		ctx, leave := a.Visit(g.Context())
		g.client(func() {
			<-ctx.Done()
			time.Sleep(time.Second) // the engine is kept until it has left
			leave()
		})
		b.want(0, time.Second+stopTakes+startTakes, nil)
	})
}

// Its requests may still be on their way to its port, which the next engine may have.
func TestAfterACrashTheNextEngineWaitsForItsRequestsToLeave(t *testing.T) {
	onGPU(t, func(g *gpu, a, b, _ *engine) {
		g.client(func() { a.want(time.Minute, startTakes, nil) })
		time.Sleep(2 * startTakes)
		a.crash <- errors.New("killed")
		a.wantState(Down)
		b.want(0, time.Minute, nil)
		a.want(0, stopTakes+startTakes, nil)
	})
}

func TestARemovedEngineFinishesItsRepliesAndTurnsAwayItsWaiters(t *testing.T) {
	onGPU(t, func(g *gpu, a, b, _ *engine) {
		g.client(func() { a.want(time.Minute, startTakes, nil) })
		g.client(func() { b.want(0, 2*startTakes, ErrRemoved) })
		time.Sleep(2 * startTakes)
		b.Remove()
		a.Remove()
		if took := time.Since(g.began); took != startTakes+time.Minute+stopTakes {
			t.Errorf("it had gone after %s", took)
		}
		a.want(0, 0, ErrRemoved)
		g.wantStarts("a")
	})
}

func TestUnderRandomTrafficEveryRequestIsServedWithinOneRoundOfTurns(t *testing.T) {
	const longestReply = 30 * time.Second
	const round = 3 * (startTakes + 2*startTakes + longestReply + stopTakes)
	for seed := range uint64(30) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			onGPU(t, func(g *gpu, a, b, c *engine) {
				random := rand.New(rand.NewPCG(seed, 0))
				upTo := func(limit time.Duration) time.Duration { return time.Duration(random.Int64N(int64(limit))) }
				b.idle = 5 * time.Second
				for range 200 {
					e, reply, patience := []*engine{a, a, a, a, b, b, c}[random.IntN(7)], upTo(longestReply), upTo(4*round)
					g.client(func() {
						ctx, cancel := context.WithTimeout(g.Context(), patience)
						defer cancel()
						if waited, err := e.ask(ctx, reply); waited > round || err != nil && ctx.Err() == nil {
							t.Errorf("a request for %s waited %s: %v", e.name, waited, err)
						}
					})
					time.Sleep(upTo(time.Second << (seed % 7)))
				}
			})
		})
	}
}
