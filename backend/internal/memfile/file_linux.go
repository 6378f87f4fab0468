package memfile

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"unsafe"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"
)

// hugePageBytes is the size of a huge page on x86, and on ARM with 4 KiB pages. With any other, Reserve reports none.
const hugePageBytes = 2 << 20

// Create makes an empty file in memory, which only this user can open.
func Create() (*os.File, error) {
	fd, err := unix.MemfdCreate("rekindle", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return nil, os.NewSyscallError("memfd_create", err)
	}
	file := os.NewFile(uintptr(fd), "a file in memory")
	if err := file.Chmod(0o600); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return file, nil
}

// Seal makes every further write to a file from Create fail, whichever process has it open.
func Seal(file *os.File) error {
	_, err := unix.FcntlInt(file.Fd(), unix.F_ADD_SEALS, unix.F_SEAL_WRITE)
	return os.NewSyscallError("fcntl", err)
}

// Link makes path lead to the file, and uses another name that begins with path. Call unlink before the file is closed.
//
// A link straight to /proc/PID/fd/N would not do. In another container, or once this process has died, that
// names some other file, which a writer would destroy. So the way leads through this process's descriptor
// of the directory, to a second link that no other process's descriptor has below it.
func Link(file *os.File, path string) (unlink func(), err error) {
	dir, err := os.Open(filepath.Dir(path))
	if err != nil {
		return nil, err
	}
	inner := path + ".fd"
	unlink = func() {
		_, _ = os.Remove(path), os.Remove(inner) // they fail only if the links have gone
		dir.Close()
	}
	descriptor := func(f *os.File) string { return fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), f.Fd()) }
	err = errors.Join(os.Symlink(descriptor(file), inner), os.Symlink(filepath.Join(descriptor(dir), filepath.Base(inner)), path))
	if err != nil {
		unlink()
		return nil, err
	}
	return unlink, nil
}

// IsRAMDisk reports whether the files in a directory are in memory too.
func IsRAMDisk(dir string) bool {
	var system unix.Statfs_t
	return unix.Statfs(dir, &system) == nil && system.Type == unix.TMPFS_MAGIC
}

// Reserve allocates room for size bytes at once, which makes writing them cheaper. A file in memory
// grows to at most size and gets huge pages, if the system has any: they take a fifth of the time to allocate,
// and half the time to read. It reports whether it has.
func Reserve(file *os.File, size int64) (huge bool) {
	var system unix.Statfs_t
	if unix.Fstatfs(int(file.Fd()), &system) != nil || system.Type != unix.TMPFS_MAGIC {
		_ = unix.Fallocate(int(file.Fd()), unix.FALLOC_FL_KEEP_SIZE, 0, size) // the writes report a full disk
		return false
	}
	pages := size / hugePageBytes
	if pages == 0 || file.Truncate(pages*hugePageBytes) != nil {
		return false
	}
	memory, unmap, err := mapAligned(file, pages*hugePageBytes)
	if err != nil {
		return false
	}
	defer unmap()
	var collapsing errgroup.Group
	workers := min(int64(runtime.GOMAXPROCS(0)), pages, 8)
	for worker := range workers {
		from, to := pages*worker/workers*hugePageBytes, pages*(worker+1)/workers*hugePageBytes
		collapsing.Go(func() error {
			// Unlike transparent huge pages, this needs no setting of the system's. But it passes over what is wholly empty.
			for at := from; at < to; at += hugePageBytes {
				if _, err := file.WriteAt([]byte{0}, at); err != nil {
					return err
				}
			}
			return unix.Madvise(memory[from:to], unix.MADV_COLLAPSE)
		})
	}
	return collapsing.Wait() == nil
}

// Map maps the first size bytes of a file in memory, with every page in place, so that no write to them can fail.
func Map(file *os.File, size int64) (memory []byte, unmap func(), err error) {
	if memory, unmap, err = mapAligned(file, size); err != nil {
		return nil, nil, err
	}
	if err := unix.Madvise(memory, unix.MADV_POPULATE_WRITE); err != nil {
		unmap()
		return nil, nil, os.NewSyscallError("madvise", err)
	}
	return memory, unmap, nil
}

// mapAligned maps a file at an address where huge pages fit.
func mapAligned(file *os.File, size int64) (memory []byte, unmap func(), err error) {
	length := uintptr(size + hugePageBytes)
	room, err := unix.MmapPtr(-1, 0, nil, length, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, nil, os.NewSyscallError("mmap", err)
	}
	unmap = func() { _ = unix.MunmapPtr(room, length) } // it fails only for a wrong address
	start := unsafe.Add(room, -uintptr(room)%hugePageBytes)
	_, err = unix.MmapPtr(int(file.Fd()), 0, start, uintptr(size), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_FIXED)
	if err != nil {
		unmap()
		return nil, nil, os.NewSyscallError("mmap", err)
	}
	return unsafe.Slice((*byte)(start), size), unmap, nil
}
