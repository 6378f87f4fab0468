package boltfile

import (
	"cmp"
	"errors"
	"io"
	"os"

	"golang.org/x/sys/unix"
)

// readScattered fills many buffers with few system calls.
func readScattered(file *os.File, into Buffers, offset int64) error {
	const maxBuffers = 1024 // IOV_MAX
	raw, err := file.SyscallConn()
	for end := offset + into.Size(); offset < end && err == nil; {
		var n int
		var readErr error
		err = raw.Control(func(fd uintptr) { n, readErr = unix.Preadv(int(fd), into[:min(len(into), maxBuffers)], offset) })
		if errors.Is(readErr, unix.EINTR) {
			continue
		}
		if n <= 0 {
			return cmp.Or(err, readErr, io.EOF)
		}
		into.Take(int64(n))
		offset += int64(n)
	}
	return err
}
