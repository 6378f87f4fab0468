//go:build unix

package portable

import (
	"errors"
	"fmt"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// OpenFile opens a file that may be renamed or removed while it is open.
func OpenFile(path string, flag int, mode os.FileMode) (*os.File, error) {
	return os.OpenFile(path, flag, mode)
}

// CreateTemp is os.CreateTemp for a file that may be removed while it is open.
func CreateTemp(dir, pattern string) (*os.File, error) { return os.CreateTemp(dir, pattern) }

// Rename moves a file within its directory, even over one from OpenFile that is still open.
func Rename(from, to string) error { return os.Rename(from, to) }

// Remove frees the name at once, even of a file from OpenFile that is still open.
func Remove(path string) error { return os.Remove(path) }

// LockDir locks a directory until the returned file is closed or the process ends. It does not wait.
func LockDir(dir string) (*os.File, error) {
	lock, err := os.Open(dir)
	if err != nil {
		return nil, err
	}
	err = syscall.Flock(int(lock.Fd()), syscall.LOCK_EX|syscall.LOCK_NB)
	if err == nil {
		return lock, nil
	}
	lock.Close()
	if errors.Is(err, syscall.EWOULDBLOCK) {
		return nil, ErrLocked
	}
	return nil, err
}

// FileVersion changes when a file is written or replaced. It is empty unless path leads to a regular file.
func FileVersion(path string) string {
	var st unix.Stat_t
	if unix.Stat(path, &st) != nil || st.Mode&unix.S_IFMT != unix.S_IFREG {
		return ""
	}
	return fmt.Sprint(st.Dev, st.Ino, st.Size, st.Mtim, st.Ctim)
}

// Changed is when a file, link or folder last changed, whatever time it was given. It is zero if there is none.
func Changed(path string) time.Time {
	var stat unix.Stat_t
	if unix.Lstat(path, &stat) != nil {
		return time.Time{}
	}
	return time.Unix(stat.Ctim.Unix())
}

// IsDiskFull also covers an exhausted quota.
func IsDiskFull(err error) bool {
	return errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT)
}

// IsRefused reports whether a connection failed because nothing listens at its address.
func IsRefused(err error) bool { return errors.Is(err, syscall.ECONNREFUSED) }

// ProcessGone reports whether no process has this id. It is cheap enough for every request.
func ProcessGone(pid int) bool { return errors.Is(syscall.Kill(pid, 0), syscall.ESRCH) }
