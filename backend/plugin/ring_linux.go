package plugin

import (
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"rekindle/backend/internal/memfile"
)

func newRing(size int64) (*ring, error) {
	file, err := memfile.Create()
	if err != nil {
		return nil, err
	}
	defer file.Close()
	memfile.Reserve(file, size)
	if err := file.Truncate(size); err != nil {
		return nil, err
	}
	memory, unmap, err := memfile.Map(file, size)
	if err != nil {
		return nil, err
	}
	// Through the first descriptor a plugin could change what has been verified for another, or shrink the file.
	readOnly, err := os.Open(fmt.Sprint("/proc/self/fd/", file.Fd()))
	if err != nil {
		unmap()
		return nil, err
	}
	return &ring{readOnly, memory, unmap}, nil
}

func (w fileWriter) Write(p []byte) (int, error) {
	n, _, err := w.conn.WriteMsgUnix(p, unix.UnixRights(int(w.file.Fd())), nil)
	return n, err
}
