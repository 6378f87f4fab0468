package launch

import (
	"fmt"
	"os"
	"os/exec"
	"os/signal"
)

// Become runs the agent and exits as it does, because Windows cannot replace a process. It returns only if it cannot start.
func Become(program string, p *Plan) error {
	signal.Notify(make(chan os.Signal, 1), os.Interrupt) // Ctrl-C is for the agent, which shares the console
	cmd := exec.Command(program, p.Args...)
	cmd.Env, cmd.Stdin, cmd.Stdout, cmd.Stderr = p.Env, os.Stdin, os.Stdout, os.Stderr
	if err := cmd.Run(); cmd.ProcessState == nil {
		return fmt.Errorf("cannot start %s: %w; install it again", program, err)
	}
	os.Exit(cmd.ProcessState.ExitCode())
	return nil
}
