package supervise

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"rekindle/backend"
	"rekindle/backend/process"
)

// A port can outlast the process that had it, as a container's does.
const addressPatience = 3 * time.Second

var errNotStarted = errors.New("it is not running, and starts with a request that names one of its models")

// Run is one run of an on-demand backend's engine. It starts the command, calls up once the engine
// answers, and stops it when ctx ends. It returns once the process has gone: nil if ctx ended it, and else the cause.
//
// One Run at a time, also among the backends that share a URL, and none during Close.
func (b *Backend) Run(ctx context.Context, up func()) error {
	err := b.run(ctx, up)
	if ctx.Err() != nil {
		b.env.Log.Info("stopped the engine")
		err = nil
	} else {
		b.env.Log.Warn("the engine's command has stopped; the next request for its model starts it again", "cause", err, "log", b.logPath())
	}
	return err
}

func (b *Backend) run(ctx context.Context, up func()) error {
	if p := b.adopt(); p != nil {
		// One that ends before it answers was on its way out, which says nothing against the command.
		if cameUp, err := b.watchRun(ctx, p, up); cameUp || ctx.Err() != nil {
			return err
		}
	}
	// Whatever answers there could have any model, and could not be stopped for the next one.
	for began := time.Now(); b.addressTaken(ctx); _ = backend.Sleep(ctx, pollDown) { // with ctx ended, nothing answers
		if time.Since(began) > addressPatience {
			return fmt.Errorf("a server that rekindle did not start answers at %s; stop it, or give this backend another port", b.env.Client.Name())
		}
	}
	_, err := b.start(ctx, func(p *process.Process) (bool, error) { return b.watchRun(ctx, p, up) })
	return err
}

// watchRun has an adapter and health checks for as long as the process lives, and no longer: the next engine may have the same URL.
func (b *Backend) watchRun(ctx context.Context, p *process.Process, up func()) (cameUp bool, err error) {
	b.update(func(s *Status) { s.Stopped, s.Starting = false, true })
	// The last run's kind is likely this one's, and a plugin can then connect while its engine loads.
	if status, _ := b.Status(); status.Engine.New != nil {
		b.use(status.Engine)
	}
	watching, stopWatching := context.WithCancel(ctx)
	var watcher sync.WaitGroup
	watcher.Go(func() {
		b.watch(watching)
		b.update(func(s *Status) {
			s.Up, s.Ready, s.Starting, s.Attaching, s.Stopped, s.Err = false, false, false, false, true, errNotStarted
		})
	})
	cameUp, err = b.attend(ctx, p, up)
	stopWatching()
	watcher.Wait()
	process.AwaitGroupExit(p.PID()) // a worker may still hold the memory that the next engine needs
	b.closeAdapter()                // it stays in its place, for whoever saw the engine up a moment ago
	return cameUp, err
}

// Leftover reports whether an engine that an earlier proxy started at this URL still runs, and whether it has this backend's command.
func (b *Backend) Leftover() (running, same bool) {
	info, same := b.leftover()
	return info != nil, same
}

// StopLeftover stops that engine.
func (b *Backend) StopLeftover() {
	if info, _ := b.leftover(); info != nil {
		b.env.Log.Info("stopping the engine left running, which the config has no place for", "pid", info.PID)
		process.Adopt(*info, b.logPath()).Stop(stopGrace)
		process.AwaitGroupExit(info.PID)
	}
}

// LastWords is the end of the engine's log, in one line.
func (b *Backend) LastWords() string { return process.LastWords(b.logPath()) }
