package process

import (
	"os"
	"os/exec"
	"os/signal"
	"syscall"
	"time"
)

// The signals that a process in front of an engine passes on. The first kind ends an engine in good order.
var (
	StopSignals  = []os.Signal{os.Interrupt, syscall.SIGTERM}
	OtherSignals []os.Signal
)

// Signal ends the group, because Windows has no signals.
func (p *Process) Signal(os.Signal) { p.Kill() }

// Become runs a command on this console and exits as that does. It returns only an error.
func Become(command []string) error {
	cmd := exec.Command(command[0], command[1:]...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
	signal.Notify(make(chan os.Signal, 1), os.Interrupt) // the console tells the command too
	err := cmd.Run()
	if cmd.ProcessState != nil {
		ExitLike(cmd.ProcessState)
	}
	return err
}

// ExitLike ends this process as a child has ended.
func ExitLike(child *os.ProcessState) { os.Exit(child.ExitCode()) }

// Guard does nothing, because Windows has no shell to do it.
func (p *Process) Guard(time.Duration) error { return nil }
