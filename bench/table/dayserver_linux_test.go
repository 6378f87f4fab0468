//go:build e2e

package table_test

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"testing"
	"time"

	ps "github.com/shirou/gopsutil/v4/process"

	"rekindle/backend"
	"rekindle/backend/process"
	"rekindle/bench"
	"rekindle/bench/day"
	"rekindle/bench/rig"
	"rekindle/bench/table"
)

// dayServer is a contender for a whole day: an engine, and whatever stands in front of it.
type dayServer struct {
	key, name string // in CONTENDERS, and in the table
	stores    bool   // it keeps KV on the disk
	// meet makes an event happen, and returns once the model is loaded again.
	meet func(context.Context, day.Event) error
	// counter finds in /metrics how many prompt tokens the engine has computed. Without one, its replies' counts are added.
	counter *regexp.Regexp

	dir, port string
	model     string // the name that requests give
	api       *backend.Client
	player    day.Player
	running   *process.Process

	parts                    [][]day.Exchange
	least, computed, written float64
}

func newDayServer(b *testing.B, key, name string) *dayServer {
	s := &dayServer{key: key, name: name, stores: key != "bare" && key != "ollama", dir: b.TempDir(), port: freePort(b), model: modelAfter(day.Morning)}
	url := "http://127.0.0.1:" + s.port
	s.api, s.player.Client = backend.NewClient(url, ""), bench.NewClient(url, "")
	must(b, os.Mkdir(s.store(), 0o700))
	table.DropPages(b, s.dir) // fails if it is not on a disk
	b.Cleanup(func() {
		s.end()
		if text, _ := os.ReadFile(s.log()); b.Failed() { // no file, no log
			fmt.Printf("The end of the log of %s:\n%s\n", name, text[max(0, len(text)-4000):])
		}
	})
	return s
}

func (s *dayServer) String() string { return s.name }
func (s *dayServer) store() string  { return filepath.Join(s.dir, "store") }
func (s *dayServer) log() string    { return filepath.Join(s.dir, "log") }

// restart stops what runs, and returns once a route of the new command answers.
func (s *dayServer) restart(ctx context.Context, route string, command []string, env ...string) (err error) {
	if err := s.stop(ctx); err != nil {
		return err
	}
	if s.running, err = process.Start(process.Spec{Command: command, Env: env, LogPath: s.log()}); err != nil {
		return err
	}
	if err := s.running.Guard(time.Second); err != nil {
		return err
	}
	return s.await(ctx, 5*time.Millisecond, func() bool {
		_, err := s.api.Get(ctx, route)
		return err == nil
	})
}

func (s *dayServer) await(ctx context.Context, every time.Duration, happened func() bool) error {
	for deadline := time.Now().Add(10 * time.Minute); !happened(); time.Sleep(every) {
		if err := s.running.Err(); err != nil {
			return fmt.Errorf("%s: %w", s.name, err)
		}
		if ctx.Err() != nil || time.Now().After(deadline) {
			return fmt.Errorf("gave up waiting for %s", s.name)
		}
	}
	return nil
}

// settle lets a contender finish its saves, so that they disturb no other. A rival does not say when it has, but it stops writing.
func (s *dayServer) settle(ctx context.Context) error {
	before := -1.0
	return s.await(ctx, 300*time.Millisecond, func() bool {
		if s.key == "rekindle" {
			if stats, err := rig.ReadStats(ctx, s.api); err != nil || stats.Cache.PendingSaves > 0 {
				return false
			}
		}
		last := before
		before = writtenByTree(s.running.PID())
		return before == last
	})
}

// writtenByTree is diskWrites for a process and its descendants. The kernel adds a child that has ended to its parent.
func writtenByTree(pid int) float64 {
	written, _ := table.ProcNumber(pid, "io", "write_bytes") // it may just have ended
	children, _ := (&ps.Process{Pid: int32(pid)}).Children()
	for _, child := range children {
		written += writtenByTree(int(child.Pid))
	}
	return written
}

// stop takes the counts of a run, which end with it.
func (s *dayServer) stop(ctx context.Context) error {
	if s.running == nil {
		return nil
	}
	defer s.end()
	s.written += writtenByTree(s.running.PID())
	if s.counter == nil {
		s.computed = uncached(slices.Concat(s.parts...))
		return nil
	}
	metrics, err := s.api.Get(ctx, "/metrics")
	found := s.counter.FindSubmatch(metrics)
	if found == nil {
		return fmt.Errorf("%s has no %s in /metrics: %w", s.name, s.counter, err)
	}
	tokens, err := strconv.ParseFloat(string(found[1]), 64)
	s.computed += tokens
	return err
}

func (s *dayServer) end() {
	if s.running != nil {
		s.running.Stop(30 * time.Second)
		process.AwaitGroupExit(s.running.PID())
		s.running = nil
		s.api.Close()
		s.player.Client.Close()
	}
}
