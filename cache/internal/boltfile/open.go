package boltfile

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"syscall"
	"time"

	bolt "go.etcd.io/bbolt"
	bolterrors "go.etcd.io/bbolt/errors"
)

var bucketMeta, keyFormat = []byte("meta"), []byte("format")

func (f *File) open(path string) (*Handle, error) {
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return nil, err
	}
	if err := ignoreMissing(checkHeadAt(path)); err != nil {
		return nil, err
	}
	// Growing the map waits for every reader, so map well over all that the file can become.
	h, mapped := &Handle{owner: f, users: map[int]int{}}, min(2*max(f.MaxSize, spanOf(path))+256<<20, 1<<43)
	err := h.open(path, mapped)
	for errors.Is(err, syscall.ENOMEM) && mapped > 1<<30 { // the address space is smaller than that
		mapped /= 2
		err = h.open(path, mapped)
	}
	if errors.Is(err, bolterrors.ErrTimeout) {
		return nil, LockedError(filepath.Dir(path))
	}
	if err != nil {
		h.file.Close()
		return nil, err
	}
	if err := f.prepare(h); err != nil {
		h.close()
		return nil, err
	}
	return h, nil
}

func (h *Handle) open(path string, mapped int64) error {
	return guard(func() (err error) {
		h.db, err = bolt.Open(path, 0o600, &bolt.Options{
			Timeout: 50 * time.Millisecond,
			// Every commit writes the whole freelist. The array's first fit leaves under a third of the map's free pages.
			FreelistType:    bolt.FreelistArrayType,
			NoStatistics:    true,
			PageSize:        PageBytes,
			InitialMmapSize: int(mapped),
			OpenFile: func(name string, flag int, mode os.FileMode) (f *os.File, err error) {
				h.file, err = openData(name, flag, mode)
				return h.file, err
			},
		})
		if err == nil {
			h.db.AllocSize = minGrowth
		}
		return err
	})
}

// prepare checks the format version, or lays out a new file.
func (f *File) prepare(h *Handle) error {
	var empty bool
	err := h.transact(false, func(tx Tx) error {
		root := tx.root()
		empty = root.top.isLeaf() && root.top.count() == 0
		if empty {
			return nil
		}
		return f.checkFormat(root)
	})
	if err != nil || !empty {
		return err
	}
	if err := checkPages(context.Background(), h.file); err != nil {
		return err
	}
	return h.transact(true, func(tx Tx) error {
		for _, name := range append([][]byte{bucketMeta}, f.Buckets...) {
			if _, err := tx.CreateBucket(name); err != nil {
				return err
			}
		}
		return tx.Bucket(bucketMeta).Put(keyFormat, Seal(Key(FormatVersion)))
	})
}

func (f *File) checkFormat(root Tree) error {
	// The number is sealed, so that a flipped bit is damage and not a newer format.
	raw, err := Unseal(root.bucket(bucketMeta).Get(keyFormat))
	if err != nil {
		return err
	}
	if v := binary.BigEndian.Uint64(raw); v != FormatVersion {
		return fmt.Errorf("%s %w (format %d; this one reads %d); upgrade, or set another cache.dir", f.Path, ErrNewerFormat, v, FormatVersion)
	}
	for _, name := range f.Buckets {
		if root.Get(name) == nil {
			return fmt.Errorf("%w: no %s bucket", ErrDamaged, name)
		}
	}
	return nil
}
