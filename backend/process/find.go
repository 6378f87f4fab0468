package process

import (
	"context"
	"fmt"
	"net"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/shirou/gopsutil/v4/host"
	psnet "github.com/shirou/gopsutil/v4/net"
	ps "github.com/shirou/gopsutil/v4/process"
)

// Info describes a process on this machine.
type Info struct {
	PID     int
	Started int64 // Unix milliseconds, to within a second; tells reuses of a process id apart
	Args    []string
	Env     []string
	Dir     string
	Exe     string
}

// Describe looks a process up. A zombie counts as gone.
func Describe(pid int) (Info, error) {
	started, err := startTime(pid)
	if err != nil {
		return Info{}, err
	}
	p, info := ps.Process{Pid: int32(pid)}, Info{PID: pid, Started: started}
	// Another user's process hides these; callers then do without.
	info.Args, _ = p.CmdlineSlice()
	info.Env, _ = p.Environ()
	info.Dir, _ = p.Cwd()
	info.Exe, _ = p.Exe()
	return info, nil
}

// startTime is in Unix milliseconds. It fails for a process that has exited.
func startTime(pid int) (int64, error) {
	p, err := ps.NewProcess(int32(pid))
	if err != nil {
		return 0, err
	}
	if isZombie(p) {
		return 0, fmt.Errorf("process %d has exited", pid)
	}
	return p.CreateTime()
}

// Running reports whether the described process is still there.
func (i Info) Running() bool {
	const slackMillis = 2000 // start times derive from the boot time, which drifts
	started, err := startTime(i.PID)
	return err == nil && max(started-i.Started, i.Started-started) <= slackMillis
}

// Path returns the name under which this process reaches a file that the described one knows by path.
func (i Info) Path(path string) string {
	if !filepath.IsAbs(path) {
		path = filepath.Join(i.Dir, path)
	}
	root := fmt.Sprintf("/proc/%d/root", i.PID)
	theirs, err := os.Stat(root)
	if ours, _ := os.Stat("/"); err == nil && !os.SameFile(theirs, ours) { // it runs in a container
		return filepath.Join(root, path)
	}
	return path
}

// Option returns the last value given for one of the flags, or else for the environment variable.
func (i Info) Option(envName string, flags ...string) (string, bool) {
	for at, arg := range slices.Backward(i.Args) {
		name, value, joined := strings.Cut(arg, "=")
		switch {
		case !slices.Contains(flags, name):
		case joined:
			return value, true
		case at+1 < len(i.Args):
			return i.Args[at+1], true
		}
	}
	for _, entry := range i.Env {
		if value, ok := strings.CutPrefix(entry, envName+"="); ok {
			return value, true
		}
	}
	return "", false
}

// Listener finds the process behind a loopback URL.
func Listener(ctx context.Context, rawURL string) (Info, bool) {
	u, err := url.Parse(rawURL)
	if err != nil {
		return Info{}, false
	}
	if ip := net.ParseIP(u.Hostname()); u.Hostname() != "localhost" && !ip.IsLoopback() && !ip.IsUnspecified() {
		return Info{}, false
	}
	// Of gopsutil's calls that list every socket, only this one is implemented on macOS, where it runs lsof.
	sockets, _ := psnet.ConnectionsWithContext(ctx, "tcp") // no list, no listener
	for _, s := range sockets {
		if s.Status == "LISTEN" && s.Pid > 0 && strconv.Itoa(int(s.Laddr.Port)) == u.Port() {
			info, err := Describe(int(s.Pid))
			return info, err == nil
		}
	}
	return Info{}, false
}

// Adopt takes over a process group that an earlier parent started. It is
// watched until it ends, so the caller must stop it.
func Adopt(info Info, logPath string) *Process {
	const poll = 100 * time.Millisecond
	p := &Process{pid: info.PID, logPath: logPath, adopted: true, done: make(chan struct{})}
	go func() {
		for info.Running() {
			time.Sleep(poll)
		}
		p.ended("status unknown")
	}()
	return p
}

// KillOrphans ends the workers of a group whose leader has died with nobody watching.
func KillOrphans(leader Info) {
	// A process id is not given out again while a group has it, until the machine restarts.
	booted, err := host.BootTime()
	if _, gone := Describe(leader.PID); err == nil && gone != nil && leader.PID > 1 && leader.Started/1000 >= int64(booted) {
		killLeftBehind(leader.PID) // usually there are none
	}
}

// KillGroup kills the group that the described process leads, if that still runs, and waits for it to go.
func (i Info) KillGroup() {
	if i.PID > 1 && i.Running() {
		killGroup(i.PID)
		AwaitGroupExit(i.PID)
	}
}
