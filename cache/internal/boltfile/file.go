// Package boltfile keeps one bbolt file usable through damage, a full disk and
// deletion. It knows nothing of what the file holds.
//
// Invariants:
//
//  1. No content of the file can crash the process. Readers go through Tree,
//     which stays within bounds, and a writer gets a Handle only after the
//     file's pages have been checked, or from Survey, which checks those that it needs.
//  2. A file is replaced only if it is proven damaged, or keeps making bbolt
//     panic. An error from the operating system proves nothing.
//  3. Readers never wait for a commit. Writers must take turns; the caller sees to that.
//  4. A file of a newer format is refused and left as it is. Files are 0600.
package boltfile

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"

	"rekindle/internal/portable"
)

const (
	// FormatVersion is written into every file. cache/format.go describes the format.
	FormatVersion = 1
	// PageBytes is the same on every machine, so that what a value costs is too.
	PageBytes = 4096
	// DamagedSuffix ends the name of a damaged file that waits to be salvaged.
	DamagedSuffix = ".damaged"
)

var (
	// ErrDamaged is proof of damage. A transaction that returns it has the file replaced.
	ErrDamaged = errors.New("damaged file")
	// ErrUnavailable stands for a failure that Options.Failed has already been told of.
	ErrUnavailable = errors.New("the store is unavailable")
	// ErrLocked means that another process has the file open.
	ErrLocked = errors.New("another rekindle is using the cache directory")
	// ErrNewerFormat means that the file's format is not FormatVersion.
	ErrNewerFormat = errors.New("was written by a newer rekindle")

	errPanic = errors.New("a panic")
)

// LockedError is ErrLocked with advice.
func LockedError(dir string) error {
	return fmt.Errorf("%w %s; stop it, or set another cache.dir", ErrLocked, dir)
}

// Options describe a file.
type Options struct {
	Path    string
	MaxSize int64
	Buckets [][]byte
	Failed  func(step string, err error)
	// NeedsRepair asks the owner to call Writable soon, and to salvage a file that has
	// been set aside under DamagedSuffix. If it is nil, a damaged file is deleted instead.
	NeedsRepair func()
}

// File is a bbolt file that is begun again when it is damaged or vanishes.
type File struct {
	Options
	Replaced atomic.Int64 // counts damaged files

	limit, room atomic.Int64
	mu          sync.Mutex // held to change current
	closed      bool
	current     atomic.Pointer[Handle] // nil while the file cannot be opened
}

// Open fails only with ErrLocked or ErrNewerFormat. After any other failure, the next write tries again.
func Open(opts Options) (*File, error) {
	f := &File{Options: opts}
	f.SetRoom(math.MaxInt64)
	f.SetLimit(opts.MaxSize)
	_ = os.Remove(f.Path + compactSuffix) // there only if a compaction was killed
	_, err := f.ensureOpen()
	if errors.Is(err, ErrLocked) || errors.Is(err, ErrNewerFormat) {
		return nil, err
	}
	if err != nil {
		f.report("open", err)
	}
	return f, nil
}

// Limit is the size that the file is to stay within. It begins as MaxSize.
func (f *File) Limit() int64 { return f.limit.Load() }

// SetLimit takes at most MaxSize, by which the file was mapped. It does not shrink the file.
func (f *File) SetLimit(size int64) { f.limit.Store(size) }

// Room is the limit, or less if that is all that the disk has for the file.
func (f *File) Room() int64 { return min(f.Limit(), f.room.Load()) }

// SetRoom says how much of the disk the file may take, with what it has already.
func (f *File) SetRoom(size int64) { f.room.Store(max(size, 0)) }

func (f *File) report(verb string, err error) { f.Failed(verb+" "+filepath.Base(f.Path), err) }

// Writable returns the handle to write through. The first call after an opening, a panic
// or Suspect checks the pages, which takes a while in a large file.
func (f *File) Writable(ctx context.Context) (*Handle, error) {
	h, err := f.ensureOpen()
	if err != nil {
		return nil, err
	}
	if h.unproven.Store(false); h.checked.Swap(true) {
		return h, nil
	}
	err = h.view(func(Tx) error { return checkPages(ctx, h.file) })
	if err != nil {
		h.checked.Store(false)
		return nil, err
	}
	return h, nil
}

// Suspect makes the next Writable check the pages again.
func (f *File) Suspect() {
	if h := f.current.Load(); h != nil {
		h.checked.Store(false)
	}
}

// ensureOpen opens the file if it is not open, or if its path no longer leads to it.
func (f *File) ensureOpen() (*Handle, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.closed {
		return nil, ErrUnavailable
	}
	if h := f.current.Load(); h != nil {
		if h.isAt(f.Path) {
			return h, nil
		}
		f.report("find", errors.New("it was removed while in use; starting a new one"))
		f.current.Store(nil)
		h.close()
	}
	h, err := f.open(f.Path)
	if errors.Is(err, ErrDamaged) || errors.Is(err, errPanic) {
		f.setAside(err)
		h, err = f.open(f.Path)
	}
	if err == nil {
		f.current.Store(h)
	}
	return h, err
}

// setAside makes way for a new file. If it cannot, the next opening finds the damage again.
func (f *File) setAside(cause error) {
	f.report("read", fmt.Errorf("%w; beginning it again", cause))
	f.Replaced.Add(1)
	// If an earlier damaged file is still there, this one was being filled from it and holds less.
	if f.NeedsRepair == nil || f.HasDamagedFile() {
		_ = removeFile(f.Path)
	} else {
		_ = portable.Rename(f.Path, f.Path+DamagedSuffix)
	}
	f.askForRepair()
}

func (f *File) askForRepair() {
	if f.NeedsRepair != nil {
		f.NeedsRepair()
	}
}

// HasDamagedFile reports whether a file waits to be salvaged.
func (f *File) HasDamagedFile() bool {
	_, err := os.Stat(f.Path + DamagedSuffix)
	return err == nil
}

// DamagedSize is the room that such a file takes.
func (f *File) DamagedSize() int64 { return sizeOnDisk(f.Path + DamagedSuffix) }

// RemoveDamagedFile deletes the file that waits to be salvaged, if there is one.
func (f *File) RemoveDamagedFile() error { return removeFile(f.Path + DamagedSuffix) }

// removeFile empties the file first, because the mapping of a stuck handle is never released and would keep its space.
func removeFile(path string) error {
	_ = os.Truncate(path, 0) // if this fails, only the space is lost
	return ignoreMissing(portable.Remove(path))
}

func ignoreMissing(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

// abandon sets the file behind h aside, unless another caller already has.
func (f *File) abandon(h *Handle, cause error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.current.CompareAndSwap(h, nil) {
		f.setAside(cause)
		h.close()
	}
}

// SetAside has a sound file salvaged like a damaged one, which needs no room for a second copy.
func (h *Handle) SetAside() error {
	f := h.owner
	f.mu.Lock()
	defer f.mu.Unlock()
	if !h.IsCurrent() || f.HasDamagedFile() {
		return ErrUnavailable
	}
	if err := portable.Rename(f.Path, f.Path+DamagedSuffix); err != nil {
		return err
	}
	f.current.Store(nil)
	return h.close()
}

// Reset deletes the file and begins an empty one.
func (f *File) Reset() error {
	f.mu.Lock()
	err := ignoreMissing(portable.Remove(f.Path))
	h := f.current.Swap(nil)
	if h != nil {
		h.close()
	}
	f.mu.Unlock()
	if err != nil {
		return err
	}
	if _, err := f.ensureOpen(); err != nil { // as on a full disk; the next write tries again
		f.report("open", err)
	}
	return nil
}

// View runs fn in a read transaction. Unless Writable has checked the pages, fn must read through Tx.Tree only.
func (f *File) View(fn func(Tx) error) error {
	h := f.current.Load()
	if h == nil {
		return ErrUnavailable
	}
	return h.view(fn)
}

// Size is the room that the file takes on its disk, which holes do not.
func (f *File) Size() int64 { return sizeOnDisk(f.Path) }

// Close does not wait for readers: the last of them closes the file.
func (f *File) Close() error {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.closed = true
	h := f.current.Swap(nil)
	if h == nil {
		return nil
	}
	return h.close()
}
