package process

import (
	ps "github.com/shirou/gopsutil/v4/process"
	"golang.org/x/sys/unix"
)

// isZombie asks the kernel. On macOS gopsutil would run ps, and an adopted engine is looked at ten times a second.
func isZombie(p *ps.Process) bool {
	const zombie = 5 // SZOMB in sys/proc.h
	info, err := unix.SysctlKinfoProc("kern.proc.pid", int(p.Pid))
	return err == nil && info.Proc.P_stat == zombie
}
