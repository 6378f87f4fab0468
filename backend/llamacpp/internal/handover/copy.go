package handover

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"rekindle/backend/internal/memfile"
	"rekindle/backend/llamacpp/internal/client"
	"rekindle/backend/llamacpp/internal/placement"
	"rekindle/backend/llamacpp/internal/slotfile"
	"rekindle/cache"
)

// Copy is a slot that the engine has copied out. Its file lasts until the last of its users has released it.
type Copy struct {
	*slotfile.File
	InMemory bool

	// These are set before it is added to a Tier.
	OffDisk   bool // its prompt must not reach a disk
	StoreOnly bool // it leaves the tier with its commit, and pushes no other copy out
	Namespace cache.Namespace
	Parts     *slotfile.Parts    // what can be stored of it; nil if nothing
	Holding   *placement.Holding // what a slot holds once all of it has gone back in; nil if it cannot

	file  *os.File
	users atomic.Int64
}

func newCopy(file *os.File, inMemory bool) (*Copy, error) {
	info, err := file.Stat()
	if err != nil {
		return nil, err
	}
	parsed, err := slotfile.Parse(file, info.Size())
	c := &Copy{File: parsed, InMemory: inMemory, file: file}
	c.users.Store(1)
	return c, err
}

// acquire reports false if the copy has gone.
func (c *Copy) acquire() bool {
	for users := c.users.Load(); users > 0; users = c.users.Load() {
		if c.users.CompareAndSwap(users, users+1) {
			return true
		}
	}
	return false
}

// Release ends one use.
func (c *Copy) Release() {
	if c.users.Add(-1) == 0 {
		go c.file.Close() // freeing gigabytes takes a while, and the caller may hold a lock
	}
}

// Errors of Save that are no failures.
var (
	ErrCancelled   = errors.New("the copy was cancelled")
	ErrNotInMemory = errors.New("the prompt must stay off the disk, and cannot be copied to memory")
)

var errNotWritten = errors.New("the slot was not handed over")

// Saving is one call of Save.
type Saving struct {
	Slot       int
	Bytes      int64 // about how large the slot is
	MemoryOnly bool

	mu        sync.Mutex
	file      *os.File // in memory, while the engine may be writing it
	cancelled bool
}

// Cancel makes the engine's next write fail, so that it gives up within milliseconds. Its slot is unharmed.
// A copy to a real file cannot be cancelled, and goes on.
func (s *Saving) Cancel() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.cancelled = true; s.file != nil {
		_ = memfile.Seal(s.file) // if that fails, the copy goes on
	}
}

// setFile reports whether the copy is still wanted.
func (s *Saving) setFile(file *os.File) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.file = file
	return !s.cancelled
}

// Save copies a slot out: to memory, or to a file if the engine fails at that. If ctx
// ends first, the engine may still write the slot later, so end it only if the call is stuck.
func (f *Folder) Save(ctx context.Context, s *Saving) (*Copy, error) {
	file, cause := f.inMemory(s.Bytes, nil)
	triedLink := cause == nil
	if triedLink {
		c, err := f.saveTo(ctx, s, file)
		if !client.Refused(err) && !errors.Is(err, errNotWritten) {
			return c, err
		}
		cause = err
	}
	if s.MemoryOnly {
		return nil, ErrNotInMemory
	}
	file, err := f.onDisk()
	if err != nil {
		return nil, err
	}
	c, err := f.saveTo(ctx, s, file)
	if err != nil {
		return nil, err
	}
	f.mu.Lock()
	if triedLink && !f.linksWork {
		f.noLinks, cause = errCannotFollow, errCannotFollow
	}
	f.mu.Unlock()
	f.noteNotInMemory(cause)
	return c, nil
}

// saveTo takes the file over, also if it fails.
func (f *Folder) saveTo(ctx context.Context, s *Saving, file namedFile) (c *Copy, err error) {
	var wrote int64
	var took time.Duration
	sealable := file.File
	if !file.inMemory {
		sealable = nil
	}
	if err = ErrCancelled; s.setFile(sealable) {
		wrote, took, err = f.Server.Save(ctx, s.Slot, file.name)
	}
	wanted := s.setFile(nil)
	if err != nil && ctx.Err() != nil {
		f.abandon(file)
		return nil, err
	}
	file.unlink()
	if info, failed := file.Stat(); failed == nil {
		f.Store.CountHandover(info.Size())
		if err == nil && (wrote == 0 || wrote != info.Size()) {
			err = fmt.Errorf("%w: the engine wrote %d bytes, and %d arrived in %s", errNotWritten, wrote, info.Size(), f.Dir)
		}
	}
	if err == nil {
		c, err = newCopy(file.File, file.inMemory)
	}
	if err != nil && !wanted {
		err = ErrCancelled
	}
	if err != nil {
		f.Workers.Go(func() { file.Close() })
		return nil, err
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.linksWork = f.linksWork || file.inMemory
	if wrote >= minSpareBytes && took > 0 { // a smaller one shows the fixed costs, and not a rate
		f.rate = f.rate.With(float64(wrote), took)
	}
	return c, nil
}

// abandon keeps the name of a save that the engine may yet begin. Without it, the engine would make a file of its own.
func (f *Folder) abandon(file namedFile) {
	if file.inMemory {
		_ = memfile.Seal(file.File) // if that fails, the engine writes to memory that is then freed
	}
	f.Workers.Go(func() {
		select {
		case <-time.After(time.Minute):
		case <-f.Life.Done():
		}
		file.unlink()
		file.Close()
	})
}

// CopyTime is how long the engine stands still to save so many bytes.
func (f *Folder) CopyTime(bytes int64) time.Duration {
	const (
		assumedRate = 1 << 30
		calls       = 2 * time.Millisecond
	)
	f.mu.Lock()
	defer f.mu.Unlock()
	return calls + time.Duration(float64(bytes)/cmp.Or(f.rate.PerSecond(), assumedRate)*float64(time.Second))
}
