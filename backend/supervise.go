package backend

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"github.com/cespare/xxhash/v2"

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
}

func (b *Backend) enginePath(extension string) string {
	return filepath.Join(b.env.Store.Dir(), fmt.Sprintf("engine-%08x.%s", uint32(xxhash.Sum64String(b.Name())), extension))
}

func (b *Backend) commandSum() uint64 {
	return xxhash.Sum64String(fmt.Sprintf("%q", b.env.Config.Command))
}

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
		var err error
		if p == nil {
			b.awaitFreeAddress()
			p, err = b.launch()
		}
		cameUp := false
		if err == nil {
			cameUp, err = b.attend(p)
		}
		if b.life.Err() != nil {
			return
		}
		failures++
		if cameUp {
			failures = 0
		}
		b.env.Log.Warn("the engine's command has stopped; starting it again", "cause", err, "log", b.enginePath("log"))
		b.update(func(s *Status) { s.Up, s.Ready, s.Err, s.Starting = false, false, err, failures < hopelessStarts })
		b.askForCheck()
		if failures > 0 {
			_ = Sleep(b.life, min(100*time.Millisecond<<min(failures, 10), maxBackoff)) // the loop sees the end
		}
	}
}

// adopt returns the engine that an earlier proxy started with this command, if it still runs.
func (b *Backend) adopt() *process.Process {
	var record engineRecord
	if raw, err := os.ReadFile(b.enginePath("json")); err != nil || json.Unmarshal(raw, &record) != nil {
		return nil
	}
	info := process.Info{PID: record.PID, Started: record.Started}
	if !info.Running() {
		process.KillOrphans(info)
		return nil
	}
	p := process.Adopt(info, b.enginePath("log"))
	if record.Command != b.commandSum() {
		b.env.Log.Info("stopping the engine left running, because its command has changed", "pid", record.PID)
		p.Stop(stopGrace)
		return nil
	}
	b.env.Log.Info("adopted the engine left running", "pid", record.PID)
	return p
}

// awaitFreeAddress lets a server that someone else started serve for as long as it runs.
func (b *Backend) awaitFreeAddress() {
	for told := false; b.life.Err() == nil; told = true {
		err := b.ping()
		if _, answered := errors.AsType[*StatusError](err); err != nil && !answered && !errors.Is(err, errStalled) {
			return
		}
		if !told {
			b.env.Log.Info("a server already answers there; the command will be started if it stops")
		}
		_ = Sleep(b.life, pollUp/4) // the loop sees the end
	}
}

func (b *Backend) launch() (*process.Process, error) {
	if err := b.life.Err(); err != nil {
		return nil, err
	}
	if dir := b.env.Config.SlotDir; dir != "" {
		_ = os.MkdirAll(dir, 0o700) // the engine names the directory if it needs it and this failed
	}
	_ = os.Truncate(b.enginePath("log"), 0) // so that its last words are this run's
	p, err := process.Start(process.Spec{
		Command: b.env.Config.Command, LogPath: b.enginePath("log"),
		Env: []string{"REKINDLE_STORE=" + b.env.Store.Dir(), "REKINDLE_BACKEND=" + b.env.Client.Base()},
	})
	if err != nil {
		return nil, err
	}
	if info, err := process.Describe(p.PID()); err == nil {
		record, _ := json.Marshal(engineRecord{info.PID, info.Started, b.commandSum()}) // plain data
		// Without the record the next proxy still finds the engine by its address, but cannot stop it.
		_ = os.WriteFile(b.enginePath("json"), record, 0o600)
	}
	b.env.Log.Info("started the engine", "pid", p.PID(), "log", b.enginePath("log"))
	return p, nil
}

// attend waits for the process to end. It stops one that has stalled, or whose backend is closed.
func (b *Backend) attend(p *process.Process) (cameUp bool, err error) {
	defer os.Remove(b.enginePath("json"))
	for stalls := 0; ; {
		status, changed := b.Status()
		if status.Up {
			stalls = 0
			if !cameUp {
				cameUp = true
				b.update(func(s *Status) { s.Starting = true })
			}
		}
		select {
		case <-p.Done():
			return cameUp, p.Err()
		case <-b.life.Done():
			p.Stop(stopGrace)
			return cameUp, b.life.Err()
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

// trimLog keeps the engine's log from eating into the cache directory's size.
func (b *Backend) trimLog() {
	var info syscall.Stat_t
	if path := b.enginePath("log"); syscall.Stat(path, &info) == nil && info.Size > min(b.env.Store.Counters().MaxBytes/64, 4<<20) {
		_ = os.Truncate(path, 0) // the engine appends, so it carries on from the start
	}
}
