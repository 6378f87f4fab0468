//go:build unix

package process

import (
	"errors"
	"slices"
	"syscall"

	ps "github.com/shirou/gopsutil/v4/process"
)

func ownGroup() *syscall.SysProcAttr { return &syscall.SysProcAttr{Setpgid: true} }

// A signal fails only if the group has gone.

func terminateGroup(leader int) { _ = syscall.Kill(-leader, syscall.SIGTERM) }

func killGroup(leader int) { _ = syscall.Kill(-leader, syscall.SIGKILL) }

// killLeftBehind ends the workers of a leader that has gone.
func killLeftBehind(leader int) { killGroup(leader) }

// groupAlive does not count a zombie whose threads have ended: it holds nothing, and in a container nobody may ever reap it.
func groupAlive(leader int) bool {
	if errors.Is(syscall.Kill(-leader, 0), syscall.ESRCH) {
		return false
	}
	pids, _ := ps.Pids() // no list, no members
	return slices.ContainsFunc(pids, func(pid int32) bool {
		if group, _ := syscall.Getpgid(int(pid)); group != leader {
			return false
		}
		threads, _ := (&ps.Process{Pid: pid}).NumThreads()
		_, err := startTime(int(pid))
		return err == nil || threads > 1
	})
}
