package rig

import (
	"fmt"
	"io"
	"os/exec"
	"slices"
	"strconv"
	"strings"

	ps "github.com/shirou/gopsutil/v4/process"

	"rekindle/backend/process"
)

// The proxy and the engines have process groups of their own, so no signal to
// the caller reaches them. This script is told which groups are alive. When its
// input closes, as it does on any death of the caller, it ends them. SIGTERM
// comes first so that the proxy stops an engine that the script has not heard of.
const watchdogScript = `
while read -r line; do groups=$line; done
for signal in TERM KILL; do
	for group in $groups; do kill -s $signal -- "-$group"; done
	[ -z "$groups" ] || sleep 1
done
rm -rf -- "$1"
`

type watchdog struct {
	cmd   *exec.Cmd
	input io.WriteCloser
}

func startWatchdog(dir string) (*watchdog, error) {
	cmd := exec.Command("/bin/sh", "-c", watchdogScript, "rekindle-watchdog", dir)
	input, err := cmd.StdinPipe()
	if err != nil {
		return nil, err
	}
	if err := startInOwnGroup(cmd); err != nil {
		return nil, err
	}
	return &watchdog{cmd, input}, nil
}

func (w *watchdog) stop() {
	w.input.Close()
	_ = w.cmd.Wait() // Close deletes the folder again, and reports that
}

// track updates the list of engines, which are the proxy's children with a group of their own.
func (r *Rig) track() {
	r.engines = slices.DeleteFunc(r.engines, func(engine process.Info) bool { return !engine.Running() })
	var groups []string
	if r.proxy != nil && r.proxy.Err() == nil {
		groups = append(groups, strconv.Itoa(r.proxy.PID()))
		for _, pid := range children(r.proxy.PID()) {
			known := slices.ContainsFunc(r.engines, func(engine process.Info) bool { return engine.PID == pid })
			if known || groupOf(pid) != pid {
				continue
			}
			if engine, err := process.Describe(pid); err == nil {
				r.engines = append(r.engines, engine)
			}
		}
	}
	for _, engine := range r.engines {
		groups = append(groups, strconv.Itoa(engine.PID))
	}
	fmt.Fprintln(r.watchdog.input, strings.Join(groups, " "))
}

func children(parent int) []int {
	proxy := ps.Process{Pid: int32(parent)}
	found, _ := proxy.Children() // a parent that has gone has none
	pids := make([]int, len(found))
	for i, child := range found {
		pids[i] = int(child.Pid)
	}
	return pids
}
