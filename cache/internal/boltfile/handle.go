package boltfile

import (
	"errors"
	"fmt"
	"os"
	"runtime/debug"
	"sync"
	"sync/atomic"

	bolt "go.etcd.io/bbolt"
)

// A file grows by a sixteenth, within these bounds: each step costs a sync, and counts as used at once.
const minGrowth, maxGrowth = 16 << 10, 64 << 20

// maxPanics is how many panics with no commit between them count as damage.
const maxPanics = 8

// Handle is one opening of a file. Its commits fail once the file has been
// replaced, so a writer never applies what it knew of one file to another.
type Handle struct {
	owner      *File
	db         *bolt.DB
	file       *os.File
	checked    atomic.Bool  // checkPages has passed, and nothing has cast doubt on it since
	unproven   atomic.Bool  // a survey has begun, and no writer has waited for its end
	panics     atomic.Int64 // since the last commit
	lastCommit int          // the id of the latest transaction known to be in the file; only writers use it
	swept      bool         // all free pages are holes; only writers use it

	mu      sync.Mutex
	stuck   bool        // a panic has left bbolt's locks held, so nothing may call it again
	users   map[int]int // counts the open transactions, by their ids
	closing bool        // the last user closes the file
}

// Tx is a bbolt transaction, with readers that are safe on damaged pages.
type Tx struct {
	*bolt.Tx
	file     *os.File
	unproven bool
}

// IsCurrent reports whether h is still the open file. A nil handle is not.
func (h *Handle) IsCurrent() bool { return h != nil && h.owner.current.Load() == h }

// IsUnsuspected reports whether h is current, and nothing has cast doubt on its pages.
func (h *Handle) IsUnsuspected() bool { return h.IsCurrent() && h.checked.Load() }

// Update commits fn even if the file must grow past its limit: a deletion needs a few pages before it frees any.
func (h *Handle) Update(fn func(Tx) error) error { return h.update(0, fn) }

// UpdateWithinSize commits fn, or fails with bbolt's ErrMaxSizeReached.
func (h *Handle) UpdateWithinSize(fn func(Tx) error) error {
	return h.update(max(h.owner.Room(), 1), fn)
}

// WriteBehind has the disk start on a large commit's pages before its sync, until stop is called.
func (h *Handle) WriteBehind() (stop func()) { return writeBehind(h.file) }

func (h *Handle) update(maxSize int64, fn func(Tx) error) error {
	if !h.IsCurrent() {
		return ErrUnavailable
	}
	h.swept = false // even a commit that fails may write to free pages
	h.db.MaxSize = boltMaxSize(maxSize)
	h.db.AllocSize = int(max(min(h.owner.Size()/16, h.owner.Room()/32, maxGrowth), minGrowth))
	err := h.handleFailure(h.transact(true, fn))
	if err == nil {
		h.panics.Store(0)
	}
	return err
}

func (h *Handle) view(fn func(Tx) error) error { return h.handleFailure(h.transact(false, fn)) }

// handleFailure gives the file up if err shows that it is damaged. One panic does not show
// that, since it may be a fault of the program. It only has the pages checked again.
func (h *Handle) handleFailure(err error) error {
	damaged := errors.Is(err, ErrDamaged)
	if !damaged && !errors.Is(err, errPanic) {
		return err
	}
	if damaged || h.panics.Add(1) >= maxPanics || h.isStuck() {
		h.owner.abandon(h, err)
	} else {
		h.checked.Store(false)
		h.owner.askForRepair()
		h.owner.report("read", err)
	}
	return ErrUnavailable
}

// transact runs fn in a transaction, and commits if it is writable and fn succeeds.
func (h *Handle) transact(writable bool, fn func(Tx) error) error {
	tx, err := h.begin(writable)
	if err != nil {
		return err
	}
	id := tx.ID()
	defer h.end(tx, id)
	// DB.Update will not do: after a panic it reads the file again, and keeps its lock if that panics too.
	return guard(func() error {
		if err := fn(Tx{tx, h.file, h.unproven.Load()}); err != nil || !writable {
			return err
		}
		if err := tx.Commit(); err != nil {
			return err
		}
		h.lastCommit = id
		return nil
	})
}

func (h *Handle) begin(writable bool) (tx *bolt.Tx, err error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.stuck || h.closing {
		return nil, ErrUnavailable
	}
	if err := checkMeta(h.file); err != nil {
		return nil, err
	}
	err = guard(func() (err error) {
		tx, err = h.db.Begin(writable)
		return err
	})
	h.stuck = errors.Is(err, errPanic)
	if err != nil {
		return nil, err
	}
	// bbolt falls back on the older meta page if the newer is damaged, but would go on with the newer's list of free pages.
	if writable && tx.ID() <= h.lastCommit {
		return nil, errors.Join(fmt.Errorf("%w: the last commit has gone", ErrDamaged), guard(tx.Rollback))
	}
	h.users[tx.ID()]++
	return tx, nil
}

func (h *Handle) hasReaderBefore(commit int) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	for id := range h.users {
		if id < commit {
			return true
		}
	}
	return false
}

func (h *Handle) isStuck() bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.stuck
}

func (h *Handle) end(tx *bolt.Tx, id int) {
	h.mu.Lock()
	if !h.stuck {
		h.stuck = errors.Is(guard(tx.Rollback), errPanic) // a committed one says only that it is closed
	}
	if h.users[id]--; h.users[id] == 0 {
		delete(h.users, id)
	}
	last := h.closing && len(h.users) == 0
	h.mu.Unlock()
	if last {
		_ = h.release() // the file has been replaced or given up
	}
}

func (h *Handle) close() error {
	h.mu.Lock()
	last := !h.closing && len(h.users) == 0
	h.closing = true
	h.mu.Unlock()
	if !last {
		return nil
	}
	return h.release()
}

// release leaks the mapping of a stuck file, because bbolt's Close would wait for ever.
func (h *Handle) release() error {
	if h.stuck {
		return h.file.Close()
	}
	return guard(h.db.Close)
}

func (h *Handle) isAt(path string) bool {
	named, err := os.Stat(path)
	if err != nil {
		return false
	}
	open, err := h.file.Stat()
	return err == nil && os.SameFile(named, open)
}

// failure is what this package's own readers of pages panic with, to leave a deep recursion.
type failure struct{ error }

// guard turns a panic or a memory fault, which is how bbolt meets a damaged page, into an error.
func guard(fn func() error) (err error) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		switch cause := recover().(type) {
		case nil:
		case failure:
			err = cause.error
		default:
			err = fmt.Errorf("%w: %v", errPanic, cause)
		}
	}()
	return fn()
}
