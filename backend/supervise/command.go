package supervise

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/cespare/xxhash/v2"

	"rekindle/backend"
	"rekindle/backend/process"
)

const (
	stopGrace = 10 * time.Second
	// After this many starts in a row that never came up, requests stop waiting for the next.
	hopelessStarts = 3
	maxBackoff     = 30 * time.Second
	// An engine is killed after this many unanswered health checks in a row: a minute, by default.
	idleStalls = 3
	// One that has a request gets an hour, since a server with one thread is silent through a whole prefill.
	busyStalls = 180
	// It may still be computing a request whose client has left, or has moved on. That gets five minutes.
	abandonedStalls = 15
)

// engineRecord lets the next proxy find an engine that outlived this one.
type engineRecord struct {
	PID     int
	Started int64
	Command uint64 // a hash: the command line may hold a key
	Launch  uint64 // a hash of the command with its extras; 0 from a release that added none
}

func (b *Backend) enginePath(name, extension string) string {
	return filepath.Join(b.env.Store.Dir(), fmt.Sprintf("engine-%08x.%s", uint32(xxhash.Sum64String(name)), extension))
}

// recordPath goes by the URL, so that whichever backend wants an address finds the engine that has it.
func (b *Backend) recordPath() string { return b.enginePath(b.env.Config.Address(), "json") }

func (b *Backend) commandSum() uint64 {
	return xxhash.Sum64String(fmt.Sprintf("%q", b.env.Config.Command))
}

// launchSum covers the extras that the config calls for, even where the engine has had to do with fewer.
func (b *Backend) launchSum() uint64 { return sumOf(b.command(b.env.Persist)) }

// supervise keeps the backend's command running until the backend is closed.
func (b *Backend) supervise() {
	if b.noAdopt {
		b.awaitFreeAddress()
		if b.life.Err() != nil {
			return
		}
	}
	p := b.adopt()
	for failures := 0; b.life.Err() == nil; p = nil {
		attend := func(p *process.Process) (bool, error) { return b.attend(b.life, p, func() {}) }
		var cameUp bool
		var err error
		if p != nil {
			cameUp, err = attend(p)
		} else {
			b.awaitFreeAddress()
			cameUp, err = b.start(b.life, attend)
		}
		if b.life.Err() != nil {
			return
		}
		failures++
		if cameUp {
			failures = 0
		}
		b.env.Log.Warn("the engine's command has stopped; starting it again", "cause", err, "log", b.logPath())
		b.update(func(s *Status) { s.Up, s.Ready, s.Err, s.Starting = false, false, err, failures < hopelessStarts })
		b.askForCheck()
		if failures > 0 {
			_ = backend.Sleep(b.life, min(100*time.Millisecond<<min(failures, 10), maxBackoff)) // the loop sees the end
		}
	}
}

// leftover returns the engine that an earlier proxy started at this URL, if it still runs.
func (b *Backend) leftover() (running *process.Info, sameCommand bool) {
	var record engineRecord
	if raw, err := os.ReadFile(b.recordPath()); err != nil || json.Unmarshal(raw, &record) != nil {
		return nil, false
	}
	info := process.Info{PID: record.PID, Started: record.Started}
	if !info.Running() {
		process.KillOrphans(info)
		return nil, false
	}
	return &info, record.Command == b.commandSum() && (record.Launch == 0 || record.Launch == b.launchSum())
}

// adopt returns the leftover engine if it has this command, and else stops it.
func (b *Backend) adopt() *process.Process {
	info, sameCommand := b.leftover()
	if info == nil {
		return nil
	}
	p := process.Adopt(*info, b.logPath())
	if !sameCommand {
		b.env.Log.Info("stopping the engine left running, because its command has changed", "pid", p.PID())
		p.Stop(stopGrace)
		return nil
	}
	b.env.Log.Info("adopted the engine left running", "pid", p.PID())
	return p
}

// awaitFreeAddress lets a server that someone else started serve for as long as it runs.
func (b *Backend) awaitFreeAddress() {
	for told := false; b.addressTaken(b.life); told = true {
		if !told {
			b.env.Log.Info("a server already answers there; the command will be started if it stops")
		}
		_ = backend.Sleep(b.life, pollUp/4) // the loop sees the end
	}
}

// addressTaken is false once ctx has ended.
func (b *Backend) addressTaken(ctx context.Context) bool {
	err := b.ping(ctx)
	_, answered := errors.AsType[*backend.StatusError](err)
	return ctx.Err() == nil && (err == nil || answered || errors.Is(err, errStalled))
}

// start launches the command and attends it until it ends.
func (b *Backend) start(ctx context.Context, attend func(*process.Process) (cameUp bool, err error)) (bool, error) {
	for {
		p, err := b.launch(ctx)
		if err != nil {
			return false, err
		}
		if cameUp, err := attend(p); cameUp || ctx.Err() != nil || !b.triesFewerExtras(err) {
			return cameUp, err
		}
	}
}

func (b *Backend) launch(ctx context.Context) (*process.Process, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	if dir := b.env.Config.SlotDir; dir != "" {
		_ = os.MkdirAll(dir, 0o700) // the engine names the directory if it needs it and this failed
	}
	_ = os.Truncate(b.logPath(), 0) // so that its last words are this run's
	command := b.nextCommand()
	p, err := process.Start(process.Spec{
		Command: command.Args, LogPath: b.logPath(),
		Env: append(command.Env, "REKINDLE_STORE="+b.env.Store.Dir(), "REKINDLE_BACKEND="+b.env.Client.Base()),
	})
	if err != nil {
		b.extras.endTrial()
		return nil, err
	}
	if info, err := process.Describe(p.PID()); err == nil {
		record, _ := json.Marshal(engineRecord{info.PID, info.Started, b.commandSum(), b.launchSum()}) // plain data
		// Without the record the next proxy still finds the engine by its address, but cannot stop it.
		_ = os.WriteFile(b.recordPath(), record, 0o600)
	}
	b.env.Log.Info("started the engine", "pid", p.PID(), "log", b.logPath())
	return p, nil
}

// attend waits for the process to end, and calls up when it first answers. It stops one that has stalled, or when ctx ends.
func (b *Backend) attend(ctx context.Context, p *process.Process, up func()) (cameUp bool, err error) {
	defer os.Remove(b.recordPath())
	defer b.extras.endTrial()
	stop := func() {
		b.env.Client.Close() // a server may wait for its idle connections before it exits
		p.Stop(stopGrace)
	}
	for stalls := 0; ; {
		status, changed := b.Status()
		if b.extras.failed.Load() {
			stop()
			return false, errCannotSave
		}
		if status.Up {
			stalls = 0
			if !cameUp {
				cameUp = true
				b.update(func(s *Status) { s.Starting = true })
				up()
			}
		}
		select {
		case <-p.Done():
			return cameUp, b.whyEnded(p, cameUp || p.Adopted())
		case <-ctx.Done():
			stop()
			return cameUp, ctx.Err()
		case <-b.Stalled().Done():
			stalls++
			if cameUp && stalls >= b.stallsAllowed(p) {
				b.env.Log.Warn("killing the engine, which has stopped answering", "silent_for", time.Duration(stalls)*b.stallAfter)
				p.Kill()
			}
		case <-changed:
			b.trimLog()
		}
	}
}

func (b *Backend) stallsAllowed(p *process.Process) int {
	switch {
	case p.Suspended():
	case b.busy.Load() > 0:
		return busyStalls
	case b.maybeBusy.Load():
		return abandonedStalls
	}
	return idleStalls
}
