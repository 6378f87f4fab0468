//go:build unix

package rig

import (
	"os/exec"
	"syscall"
)

func startInOwnGroup(cmd *exec.Cmd) error {
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	return cmd.Start()
}

// groupOf is no group's id for a process that has gone.
func groupOf(pid int) int {
	group, _ := syscall.Getpgid(pid)
	return group
}

func freeze(pid int) { _ = syscall.Kill(pid, syscall.SIGSTOP) } // fails only if it has gone
