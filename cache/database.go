package cache

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"syscall"

	bolt "go.etcd.io/bbolt"
	bolterrors "go.etcd.io/bbolt/errors"
)

// formatVersion is written into both files. docs/store.md describes the format.
const formatVersion = 1

// pageBytes is the same on every machine, so that a node's cost is too.
const pageBytes = 4096

// A file grows by a sixteenth, within these bounds: each step costs a sync, and counts as used at once.
const minGrowth, maxGrowth = 16 << 10, 64 << 20

var (
	bucketMeta = []byte("meta")
	keyFormat  = []byte("format")

	errDamagedFile = errors.New("damaged file")
	errPanic       = errors.New("a panic")
	errUnavailable = errors.New("the store is unavailable")
	errNewerFormat = errors.New("was written by a newer rekindle")
)

// database is a bbolt file that is begun again when it is damaged or vanishes.
type database struct {
	path    string
	maxSize int64
	buckets [][]byte
	failed  func(what string, err error)
	// repair is asked to check the file, or to salvage one that has been set aside. Without it, a damaged file is deleted.
	repair func()

	swapping sync.Mutex
	closed   bool
	current  atomic.Pointer[handle] // nil while the file cannot be opened

	discarded atomic.Int64 // damaged files
	panics    atomic.Int64 // since the last commit
}

func openDatabase(path string, maxSize int64, buckets [][]byte, repair func(), failed func(string, error)) (*database, error) {
	d := &database{repair: repair, path: path, maxSize: maxSize, buckets: buckets, failed: failed}
	if _, err := d.writable(); errors.Is(err, ErrLocked) || errors.Is(err, errNewerFormat) {
		return nil, err
	} else if err != nil {
		failed("open "+filepath.Base(path), err)
	}
	return d, nil
}

// writable returns the open file, first opening it if it is not open or its path no longer leads to it.
func (d *database) writable() (*handle, error) {
	d.swapping.Lock()
	defer d.swapping.Unlock()
	if d.closed {
		return nil, errUnavailable
	}
	if h := d.current.Load(); h != nil {
		if h.isAt(d.path) {
			return h, nil
		}
		d.failed("find "+filepath.Base(d.path), errors.New("it was removed while in use; starting a new one"))
		d.current.Store(nil)
		h.close()
	}
	h, err := d.open(d.path)
	if errors.Is(err, errDamagedFile) || errors.Is(err, errPanic) {
		d.discard(err)
		h, err = d.open(d.path)
	}
	if err == nil {
		d.current.Store(h)
	}
	return h, err
}

// discard makes way for a new file. If that fails, so does the next open.
func (d *database) discard(cause error) {
	d.failed("read "+filepath.Base(d.path), fmt.Errorf("%w; beginning it again", cause))
	d.discarded.Add(1)
	d.panics.Store(0)
	// If the last damaged file is still there, this one has only a part of that.
	if _, err := os.Stat(d.path + damagedSuffix); d.repair == nil || err == nil || os.Rename(d.path, d.path+damagedSuffix) != nil {
		_ = removeFile(d.path)
	}
	d.askForRepair()
}

func (d *database) askForRepair() {
	if d.repair != nil {
		d.repair()
	}
}

// removeFile empties the file first: the mapping of a stuck handle is never released, and would keep its space.
func removeFile(path string) error {
	_ = os.Truncate(path, 0) // then only the space is lost
	return os.Remove(path)
}

// abandon discards the file behind h, unless another caller already has.
func (d *database) abandon(h *handle, cause error) {
	d.swapping.Lock()
	defer d.swapping.Unlock()
	if d.current.CompareAndSwap(h, nil) {
		d.discard(cause)
		h.close()
	}
}

// restart deletes the file and begins an empty one.
func (d *database) restart() error {
	d.swapping.Lock()
	err := os.Remove(d.path)
	if h := d.current.Swap(nil); h != nil {
		h.close()
	}
	d.swapping.Unlock()
	if err == nil || errors.Is(err, fs.ErrNotExist) {
		_, err = d.writable()
	}
	return err
}

// swap puts the file at path in the place of old's.
func (d *database) swap(old, fresh *handle, path string) error {
	d.swapping.Lock()
	defer d.swapping.Unlock()
	if d.current.Load() != old {
		return errUnavailable
	}
	if err := os.Rename(path, d.path); err != nil {
		return err
	}
	d.current.Store(fresh)
	old.close()
	return nil
}

func (d *database) open(path string) (*handle, error) {
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return nil, err
	}
	if err := checkHeadAt(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	// Growing the map waits for every reader, so map well over all that the file can become.
	h, mapped := &handle{}, min(2*max(d.maxSize, d.size())+256<<20, 1<<43)
	err := h.open(path, mapped)
	for ; errors.Is(err, syscall.ENOMEM) && mapped > 1<<30; err = h.open(path, mapped) {
		mapped /= 2 // the address space is smaller than the limit
	}
	switch {
	case errors.Is(err, bolterrors.ErrTimeout):
		return nil, lockedError(filepath.Dir(path))
	case err != nil:
		h.file.Close()
		return nil, err
	}
	if err := d.prepare(h); err != nil {
		h.close()
		return nil, err
	}
	return h, nil
}

// prepare checks the format version, or lays out a new file.
func (d *database) prepare(h *handle) error {
	var empty bool
	err := h.transact(false, func(tx *bolt.Tx) error {
		root := rootTree(tx)
		if empty = root.top.isLeaf() && root.top.count() == 0; empty {
			return nil
		}
		return d.checkFormat(root)
	})
	if err != nil || !empty {
		return err
	}
	if err := checkPages(context.Background(), h.file); err != nil {
		return err
	}
	return h.transact(true, func(tx *bolt.Tx) error {
		for _, name := range append([][]byte{bucketMeta}, d.buckets...) {
			if _, err := tx.CreateBucket(name); err != nil {
				return err
			}
		}
		return tx.Bucket(bucketMeta).Put(keyFormat, seal(key64(formatVersion)))
	})
}

func (d *database) checkFormat(root tree) error {
	// Sealed, so that a flipped bit is damage and not a newer format.
	raw, err := unseal(root.bucket(bucketMeta).Get(keyFormat))
	if err != nil {
		return err
	}
	if v := binary.BigEndian.Uint64(raw); v != formatVersion {
		return fmt.Errorf("%s %w (format %d; this one reads %d); upgrade, or set another cache.dir", d.path, errNewerFormat, v, formatVersion)
	}
	for _, name := range d.buckets {
		if root.Get(name) == nil {
			return fmt.Errorf("%w: no %s bucket", errDamagedFile, name)
		}
	}
	return nil
}

// view runs fn in a read transaction on the current file.
func (d *database) view(fn func(*handle, *bolt.Tx) error) error {
	h := d.current.Load()
	if h == nil {
		return errUnavailable
	}
	return d.outcome(h, h.transact(false, func(tx *bolt.Tx) error { return fn(h, tx) }))
}

// update commits fn to the file behind h. With capped, it fails rather than grow past maxSize.
// Deletions are not capped: they need a few pages before they free any.
func (d *database) update(h *handle, capped bool, fn func(*bolt.Tx) error) error {
	if h == nil || d.current.Load() != h {
		return errUnavailable
	}
	h.db.MaxSize, h.db.AllocSize = 0, int(max(min(d.size()/16, d.maxSize/32, maxGrowth), minGrowth))
	if capped {
		h.db.MaxSize = int(d.maxSize)
	}
	err := d.outcome(h, h.transact(true, fn))
	if err == nil {
		d.panics.Store(0)
	}
	return err
}

// outcome gives the file up if err shows that it is damaged. A panic alone does not show that: it has
// the pages checked before the next write, and counts only if it leaves bbolt stuck or keeps coming.
func (d *database) outcome(h *handle, err error) error {
	const maxPanics = 8
	if errors.Is(err, errDamagedFile) || errors.Is(err, errPanic) && (d.panics.Add(1) >= maxPanics || h.isStuck()) {
		d.abandon(h, err)
		return errUnavailable
	}
	if errors.Is(err, errPanic) {
		h.suspect.Store(true)
		d.askForRepair()
		d.failed("read "+filepath.Base(d.path), err)
		return errUnavailable
	}
	return err
}

func (d *database) size() int64 {
	info, err := os.Stat(d.path)
	if err != nil {
		return 0
	}
	return info.Size()
}

func (d *database) close() error {
	d.swapping.Lock()
	defer d.swapping.Unlock()
	d.closed = true
	if h := d.current.Swap(nil); h != nil {
		return h.close()
	}
	return nil
}
