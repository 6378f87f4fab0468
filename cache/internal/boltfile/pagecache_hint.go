//go:build linux || darwin

package boltfile

import "os"

// hint keeps the file open during the call.
func hint(file *os.File, call func(fd int) error) {
	if raw, err := file.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { _ = call(int(fd)) })
	}
}
