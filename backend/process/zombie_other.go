//go:build !darwin

package process

import (
	"slices"

	ps "github.com/shirou/gopsutil/v4/process"
)

func isZombie(p *ps.Process) bool {
	status, _ := p.Status() // a process that has gone has none
	return slices.Contains(status, ps.Zombie)
}
