package portable

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	ps "github.com/shirou/gopsutil/v4/process"
	"golang.org/x/sys/windows"
)

// inRoot works through os.Root, whose calls, unlike the plain ones, ask Windows to treat open files as Unix does.
func inRoot(path string, do func(root *os.Root, name string) error) error {
	root, err := os.OpenRoot(filepath.Dir(path))
	if err != nil {
		return err
	}
	defer root.Close()
	return do(root, filepath.Base(path))
}

func OpenFile(path string, flag int, mode os.FileMode) (file *os.File, err error) {
	err = inRoot(path, func(root *os.Root, name string) (err error) {
		file, err = root.OpenFile(name, flag, mode)
		return err
	})
	return file, err
}

func CreateTemp(dir, pattern string) (*os.File, error) {
	file, err := os.CreateTemp(dir, pattern)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return OpenFile(file.Name(), os.O_RDWR, 0)
}

func Rename(from, to string) error {
	return inRoot(from, func(root *os.Root, name string) error { return root.Rename(name, filepath.Base(to)) })
}

func Remove(path string) error { return inRoot(path, (*os.Root).Remove) }

// LockDir holds a file that it shares with nobody, because Windows cannot lock a directory.
func LockDir(dir string) (*os.File, error) {
	path := filepath.Join(dir, "lock")
	name, err := windows.UTF16PtrFromString(path)
	if err != nil {
		return nil, err
	}
	handle, err := windows.CreateFile(name, windows.GENERIC_READ, 0, nil, windows.OPEN_ALWAYS, windows.FILE_ATTRIBUTE_NORMAL, 0)
	if errors.Is(err, windows.ERROR_SHARING_VIOLATION) {
		return nil, ErrLocked
	}
	if err != nil {
		return nil, &os.PathError{Op: "open", Path: path, Err: err}
	}
	return os.NewFile(uintptr(handle), path), nil
}

func FileVersion(path string) string {
	file, err := os.Open(path)
	if err != nil {
		return ""
	}
	defer file.Close()
	var info windows.ByHandleFileInformation
	if windows.GetFileInformationByHandle(windows.Handle(file.Fd()), &info) != nil || info.FileAttributes&windows.FILE_ATTRIBUTE_DIRECTORY != 0 {
		return ""
	}
	return fmt.Sprint(info.VolumeSerialNumber, info.FileIndexHigh, info.FileIndexLow, info.FileSizeHigh, info.FileSizeLow, info.LastWriteTime, info.CreationTime)
}

func IsDiskFull(err error) bool {
	return errors.Is(err, windows.ERROR_DISK_FULL) || errors.Is(err, windows.ERROR_HANDLE_DISK_FULL) || errors.Is(err, windows.ERROR_DISK_QUOTA_EXCEEDED)
}

func IsRefused(err error) bool { return errors.Is(err, windows.WSAECONNREFUSED) }

func ProcessGone(pid int) bool {
	exists, err := ps.PidExists(int32(pid))
	return err == nil && !exists
}

// Changed is when a file, link or folder was last written. It is zero if there is none.
func Changed(path string) time.Time {
	info, err := os.Lstat(path)
	if err != nil {
		return time.Time{}
	}
	return info.ModTime()
}
