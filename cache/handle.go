package cache

import (
	"errors"
	"fmt"
	"os"
	"runtime/debug"
	"sync"
	"time"

	bolt "go.etcd.io/bbolt"
)

// handle is one opening of a bbolt file.
type handle struct {
	db       *bolt.DB
	file     *os.File
	pageSize int64

	// A panic inside Begin leaves bbolt's locks held; gate keeps later callers away from them.
	gate    sync.Mutex
	stuck   bool
	users   int  // open transactions
	closing bool // the last user closes the file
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
			h.db.AllocSize, h.pageSize = minGrowth, int64(h.db.Info().PageSize)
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
		return tx.Commit()
	})
}

func (h *handle) begin(writable bool) (tx *bolt.Tx, err error) {
	h.gate.Lock()
	defer h.gate.Unlock()
	if h.stuck || h.closing {
		return nil, errUnavailable
	}
	if err := checkMeta(h.file, h.pageSize); err != nil {
		return nil, err
	}
	err = guard(func() (err error) {
		tx, err = h.db.Begin(writable)
		return err
	})
	if h.stuck = errors.Is(err, errDamagedFile); err == nil {
		h.users++
	}
	return tx, err
}

func (h *handle) end(tx *bolt.Tx) {
	h.gate.Lock()
	if !h.stuck {
		h.stuck = errors.Is(guard(tx.Rollback), errDamagedFile) // a committed one says only that it is closed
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

// release leaks the mapping of a stuck file, which would keep the deleted file's space if it were not emptied.
func (h *handle) release() error {
	if h.stuck {
		return errors.Join(h.file.Truncate(0), h.file.Close())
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

// guard turns bbolt's ways of meeting a damaged page, a panic or a memory fault, into an error.
func guard(fn func() error) (err error) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("%w: %v", errDamagedFile, cause)
		}
	}()
	return fn()
}
