package boltfile

import (
	"context"
	"errors"

	bolt "go.etcd.io/bbolt"

	"rekindle/internal/portable"
)

const compactSuffix = ".compacting"

// MaxCommitBytes is where a writer should end a commit, which holds its data in memory twice.
const MaxCommitBytes = 16 << 20

// Compact rewrites the file without its free pages, and returns the handle that
// takes the place of h. It needs room for a second copy meanwhile.
func (h *Handle) Compact(ctx context.Context) (*Handle, error) {
	if !h.IsCurrent() {
		return nil, ErrUnavailable
	}
	path := h.owner.Path + compactSuffix
	defer func() { _ = portable.Remove(path) }() // still there only after a failure
	fresh, err := h.owner.open(path)
	if err != nil {
		return nil, err
	}
	fresh.checked.Store(true)
	err = h.view(func(tx Tx) (err error) {
		for i := 0; i < len(h.owner.Buckets) && err == nil; i++ {
			err = copyBucket(ctx, tx, fresh, h.owner.Buckets[i])
		}
		return err
	})
	if err == nil {
		err = h.owner.swap(h, fresh, path)
	}
	if err != nil {
		fresh.close()
		return nil, err
	}
	return fresh, nil
}

// swap puts the file at path in the place of old's.
func (f *File) swap(old, fresh *Handle, path string) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if !old.IsCurrent() {
		return ErrUnavailable
	}
	if err := portable.Rename(path, f.Path); err != nil {
		return err
	}
	f.current.Store(fresh)
	old.close()
	return nil
}

// copyBucket stands in for bolt.Compact, which would read blobs through the map, page by page.
func copyBucket(ctx context.Context, from Tx, to *Handle, name []byte) error {
	source := from.Bucket(name)
	cursor := source.Cursor()
	k, v := cursor.First()
	for {
		err := to.transact(true, func(tx Tx) error {
			target := tx.Bucket(name)
			target.FillPercent = 0.9 // keys arrive in order
			for held := 0; k != nil && held < MaxCommitBytes; k, v = cursor.Next() {
				size, err := copyEntry(from, name, target, k, v)
				if err != nil {
					return err
				}
				held += size
			}
			return errors.Join(target.SetSequence(source.Sequence()), ctx.Err())
		})
		if err != nil || k == nil {
			return err
		}
	}
}

func copyEntry(from Tx, name []byte, target *bolt.Bucket, k, v []byte) (int, error) {
	if v != nil || from.Bucket(name).Bucket(k) == nil {
		return len(k) + len(v), target.Put(k, v)
	}
	offset, size := from.Tree(name).locateBlob(k)
	require(size > 0, "a blob is missing")
	data := make([]byte, size)
	readAt(from.file, data, offset)
	return len(data), PutBlob(target, k, data)
}
