package process

import (
	"os"
	"os/exec"
	"strconv"
	"syscall"
)

func ownGroup() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{CreationFlags: syscall.CREATE_NEW_PROCESS_GROUP}
}

// terminateGroup gives no notice, because Windows has no SIGTERM.
func terminateGroup(leader int) { killGroup(leader) }

func killGroup(leader int) {
	if exec.Command("taskkill", "/F", "/T", "/PID", strconv.Itoa(leader)).Run() == nil {
		return
	}
	// The caller waits for the leader, so that at least must end.
	if p, err := os.FindProcess(leader); err == nil {
		_ = p.Kill() // fails only if it has gone
		_ = p.Release()
	}
}

// killLeftBehind does nothing, because Windows may already have given the leader's id to another process.
func killLeftBehind(int) {}

// groupAlive is false for the same reason.
func groupAlive(int) bool { return false }
