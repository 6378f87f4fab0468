//go:build unix

package launch

import (
	"fmt"
	"syscall"
)

// Become replaces this process with the agent, which so gets the terminal and the signals, and gives the exit code.
// It returns only if that fails.
func Become(program string, p *Plan) error {
	err := syscall.Exec(program, append([]string{program}, p.Args...), p.Env)
	return fmt.Errorf("cannot start %s: %w; install it again", program, err)
}
