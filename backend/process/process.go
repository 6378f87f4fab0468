// Package process starts, finds and stops engine processes.
//
// Invariant: an engine runs in a process group of its own and is signalled as
// a group, because some engines' workers outlive their server.
package process

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"slices"
	"strings"
	"time"

	ps "github.com/shirou/gopsutil/v4/process"
)

// Spec says what to run.
type Spec struct {
	Command []string
	Env     []string // added to this process's environment
	// LogPath is appended to. It is a file, not a pipe, so that the child survives its parent's death.
	LogPath string
	// Foreground gives it this process's output in place of a log, so that it sees the terminal if there is one.
	Foreground bool
}

// Process is a running child, or an adopted one.
type Process struct {
	pid     int
	logPath string
	adopted bool
	guard   io.Writer // see Guard
	done    chan struct{}
	exit    string           // set before done closes
	state   *os.ProcessState // likewise; nil if it was adopted
}

// Start runs spec in a new process group.
func Start(spec Spec) (*Process, error) {
	if len(spec.Command) == 0 {
		return nil, errors.New("the command is empty")
	}
	cmd := exec.Command(spec.Command[0], spec.Command[1:]...)
	cmd.Env = append(os.Environ(), spec.Env...)
	cmd.SysProcAttr = ownGroup()
	// An engine without a log still serves, so a full or read-only disk does not stop it.
	if spec.Foreground {
		cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	} else if log, err := os.OpenFile(spec.LogPath, os.O_CREATE|os.O_WRONLY|os.O_APPEND, 0o600); err == nil {
		defer log.Close()
		cmd.Stdout, cmd.Stderr = log, log
	}
	if err := cmd.Start(); err != nil {
		return nil, fmt.Errorf("%w; install it, or give its full path in the command", err)
	}
	p := &Process{pid: cmd.Process.Pid, logPath: spec.LogPath, done: make(chan struct{})}
	go func() {
		_ = cmd.Wait() // the state below says the same
		p.state = cmd.ProcessState
		p.ended(p.state.String())
	}()
	return p, nil
}

func (p *Process) ended(how string) {
	killLeftBehind(p.pid)
	p.exit = how
	close(p.done)
}

// SetGrace replaces the grace that Guard was given.
func (p *Process) SetGrace(grace time.Duration) {
	if p.guard != nil {
		fmt.Fprintln(p.guard, int(grace.Seconds()))
	}
}

// PID is also the id of the process group.
func (p *Process) PID() int { return p.pid }

// Done is closed once the process has exited.
func (p *Process) Done() <-chan struct{} { return p.done }

// Err is nil while the process runs. Then it says, in one line, how it ended and what it logged last.
func (p *Process) Err() error {
	select {
	case <-p.done:
		return fmt.Errorf("the process ended (%s): %s", p.exit, LastWords(p.logPath))
	default:
		return nil
	}
}

// Exit says how the process ended, and quotes nothing of its log. It is valid once Done is closed.
func (p *Process) Exit() string { return p.exit }

// State is how a child ended. It is valid once Done is closed.
func (p *Process) State() *os.ProcessState { return p.state }

// Adopted reports whether another process started this one.
func (p *Process) Adopted() bool { return p.adopted }

// Suspended reports whether a signal has stopped the process, so that it can be computing nothing.
func (p *Process) Suspended() bool {
	status, _ := (&ps.Process{Pid: int32(p.pid)}).Status() // a process that has gone has none
	return slices.Contains(status, ps.Stop)
}

// Kill is kill -9 on the group. It returns once the process has gone.
func (p *Process) Kill() { p.Stop(0) }

// Stop sends SIGTERM, and SIGKILL after grace. It returns once the process has gone.
func (p *Process) Stop(grace time.Duration) {
	if p.Err() != nil {
		return
	}
	if grace > 0 {
		terminateGroup(p.pid)
	}
	select {
	case <-p.done:
	case <-time.After(grace):
		killGroup(p.pid)
		<-p.done
	}
}

// LastWords picks the log lines most likely to say why a process ended.
func LastWords(logPath string) string {
	const tailBytes, keep = 8 << 10, 3
	f, err := os.Open(logPath)
	if err != nil {
		return "no log"
	}
	defer f.Close()
	_, _ = f.Seek(-tailBytes, io.SeekEnd) // a shorter log is read from its start
	tail, _ := io.ReadAll(f)
	var lines, complaints []string
	for line := range bytes.Lines(tail) {
		text := strings.TrimSpace(string(line))
		if text == "" {
			continue
		}
		lines = append(lines, text)
		if lower := strings.ToLower(text); strings.Contains(lower, "error") || strings.Contains(lower, "fail") {
			complaints = append(complaints, text)
		}
	}
	if len(complaints) > 0 {
		lines = complaints
	}
	return strings.Join(lines[max(0, len(lines)-keep):], " | ")
}

// FreePort returns a loopback port that nothing listens on.
func FreePort() (int, error) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return 0, err
	}
	defer l.Close()
	return l.Addr().(*net.TCPAddr).Port, nil
}
