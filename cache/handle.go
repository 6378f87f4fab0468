package cache

import (
	"errors"
	"fmt"
	"os"
	"runtime/debug"
	"sync"
	"sync/atomic"
	"time"

	bolt "go.etcd.io/bbolt"
)

// handle is one opening of a bbolt file.
type handle struct {
	db      *bolt.DB
	file    *os.File
	suspect atomic.Bool // a transaction has panicked since the pages were checked

	// A panic inside Begin leaves bbolt's locks held; gate keeps later callers away from them.
	gate       sync.Mutex
	stuck      bool
	lastCommit int  // the id of the latest transaction that is known to be in the file
	users      int  // open transactions
	closing    bool // the last user closes the file
}

func (h *handle) open(path string, mapped int64) error {
	return guard(func() (err error) {
		h.db, err = bolt.Open(path, 0o600, &bolt.Options{
			Timeout: 50 * time.Millisecond,
			// Every commit writes the whole freelist. The array's first fit leaves under a third of the map's free pages.
			FreelistType:    bolt.FreelistArrayType,
			NoStatistics:    true,
			PageSize:        pageBytes,
			InitialMmapSize: int(mapped),
			OpenFile: func(name string, flag int, mode os.FileMode) (f *os.File, err error) {
				h.file, err = os.OpenFile(name, flag, mode)
				return h.file, err
			},
		})
		if err == nil {
			h.db.AllocSize = minGrowth
		}
		return err
	})
}

// transact runs fn in a transaction, and commits if it is writable and fn succeeds.
func (h *handle) transact(writable bool, fn func(*bolt.Tx) error) error {
	tx, err := h.begin(writable)
	if err != nil {
		return err
	}
	defer h.end(tx)
	// Not DB.Update: after a panic it reads the file again, and keeps its lock if that panics too.
	return guard(func() error {
		if err := fn(tx); err != nil || !writable {
			return err
		}
		id := tx.ID()
		if err := tx.Commit(); err != nil {
			return err
		}
		h.lastCommit = id // only writers use it, and they take turns
		return nil
	})
}

func (h *handle) begin(writable bool) (tx *bolt.Tx, err error) {
	h.gate.Lock()
	defer h.gate.Unlock()
	if h.stuck || h.closing {
		return nil, errUnavailable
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
		return nil, errors.Join(fmt.Errorf("%w: the last commit has gone", errDamagedFile), guard(tx.Rollback))
	}
	h.users++
	return tx, nil
}

func (h *handle) isStuck() bool {
	h.gate.Lock()
	defer h.gate.Unlock()
	return h.stuck
}

func (h *handle) end(tx *bolt.Tx) {
	h.gate.Lock()
	if !h.stuck {
		h.stuck = errors.Is(guard(tx.Rollback), errPanic) // a committed one says only that it is closed
	}
	h.users--
	last := h.closing && h.users == 0
	h.gate.Unlock()
	if last {
		_ = h.release() // the file has been replaced or given up
	}
}

// close waits for nobody.
func (h *handle) close() error {
	h.gate.Lock()
	last := !h.closing && h.users == 0
	h.closing = true
	h.gate.Unlock()
	if !last {
		return nil
	}
	return h.release()
}

// release leaks the mapping of a stuck file.
func (h *handle) release() error {
	if h.stuck {
		return h.file.Close()
	}
	return guard(h.db.Close)
}

func (h *handle) isAt(path string) bool {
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
