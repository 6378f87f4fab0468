//go:build unix

package process

import (
	"os"
	"os/exec"
	"os/signal"
	"strconv"
	"syscall"
	"time"
)

// The signals that a process in front of an engine passes on. The first kind ends an engine in good order.
var (
	StopSignals  = []os.Signal{syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP}
	OtherSignals = []os.Signal{syscall.SIGQUIT, syscall.SIGUSR1, syscall.SIGUSR2}
)

// Signal sends a signal to the group, as a terminal does.
func (p *Process) Signal(s os.Signal) {
	select {
	case <-p.done:
	default:
		_ = syscall.Kill(-p.pid, s.(syscall.Signal)) // it fails only if the group has gone
	}
}

// Become replaces this process with a command, and returns only an error.
func Become(command []string) error {
	path, err := exec.LookPath(command[0])
	if err != nil {
		return err
	}
	return syscall.Exec(path, command, os.Environ())
}

// ExitLike ends this process as a child has ended.
func ExitLike(child *os.ProcessState) {
	status := child.Sys().(syscall.WaitStatus)
	if !status.Signaled() {
		os.Exit(child.ExitCode())
	}
	// Go's runtime takes the other signals for a crash of its own, so those get the code that a shell would give.
	if s := status.Signal(); s == syscall.SIGINT || s == syscall.SIGTERM || s == syscall.SIGHUP || s == syscall.SIGKILL {
		signal.Reset(s)
		_ = syscall.Kill(os.Getpid(), s) // a container's first process is immune
		time.Sleep(100 * time.Millisecond)
	}
	os.Exit(128 + int(status.Signal()))
}

// guardScript waits for its input to close, as it does on any death of its parent. It stops looking once the group
// has gone, because the id may then be given out again.
const guardScript = `
left=$2
while read -r grace; do left=$grace; done
while [ "$left" -gt 0 ]; do
	kill -s 0 -- "-$1" || exit
	sleep 1
	left=$((left - 1))
done
kill -s KILL -- "-$1"
`

// Guard has the group killed if it outlives this process by more than grace. It ends with the group.
func (p *Process) Guard(grace time.Duration) error {
	cmd := exec.Command("/bin/sh", "-c", guardScript, "engine-guard", strconv.Itoa(p.pid), strconv.Itoa(int(grace.Seconds())))
	cmd.SysProcAttr = ownGroup()
	input, err := cmd.StdinPipe()
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		return err
	}
	p.guard = input
	go func() {
		<-p.done
		input.Close()
		_ = cmd.Wait() // it has nothing to say
	}()
	return nil
}
