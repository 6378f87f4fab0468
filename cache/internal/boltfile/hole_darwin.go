package boltfile

import (
	"os"

	"golang.org/x/sys/unix"
)

// punchHole borrows the wrapper of fstore_t, which begins as fpunchhole_t does: two unused words, an offset and a length.
func punchHole(file *os.File, offset, size int64) error {
	return unix.FcntlFstore(file.Fd(), unix.F_PUNCHHOLE, &unix.Fstore_t{Offset: offset, Length: size})
}
