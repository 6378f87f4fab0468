//go:build !linux

package process

import "time"

// StartTime is when the process started.
func (i Info) StartTime() time.Time { return time.UnixMilli(i.Started + 1) }
