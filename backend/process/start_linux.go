package process

import (
	"bytes"
	"fmt"
	"os"
	"strconv"
	"time"
)

// StartTime is when the process started, or a few hundredths of a second later.
// On Linux, Started can be a second early, because it counts from a boot time in whole seconds.
func (i Info) StartTime() time.Time {
	const tick, startField = 10 * time.Millisecond, 19
	stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", i.PID)) // a process that has gone has no fields
	fields := bytes.Fields(stat[bytes.LastIndexByte(stat, ')')+1:])
	var uptime float64
	text, _ := os.ReadFile("/proc/uptime")
	if _, err := fmt.Sscan(string(text), &uptime); err != nil || len(fields) <= startField {
		return time.UnixMilli(i.Started)
	}
	ticks, _ := strconv.ParseInt(string(fields[startField]), 10, 64) // the kernel wrote it
	return time.Now().Add(time.Duration(ticks+1)*tick - time.Duration(uptime*float64(time.Second)))
}
