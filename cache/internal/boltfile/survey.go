package boltfile

import (
	"context"

	bolt "go.etcd.io/bbolt"
)

// Checking every page of a large file takes many seconds. A survey does that in the background, on the
// file as it was opened. Meanwhile a writer may add entries: the few pages on the way to each are checked first.

// maxOverflow bounds one page of records, which is far smaller. bbolt would free as many pages as a damaged header claims.
const maxOverflow = 1 << 12

// Survey begins to check the pages, and then has read go over the same commit, both on another goroutine. If the file
// is not open, it fails at once and returns nil. Until done has been called with the result, commits through the handle must get their
// buckets from Tx.BucketFor and delete nothing else, and nobody may call Writable.
func (f *File) Survey(ctx context.Context, read func(Tx) error, done func(error)) *Handle {
	h := f.current.Load()
	if h == nil {
		done(ErrUnavailable)
		return nil
	}
	h.unproven.Store(true)
	h.checked.Store(true) // now, so that a Suspect during the survey is not lost
	began := make(chan struct{})
	go func() {
		var c *pageChecker
		err := h.view(func(tx Tx) error {
			c = newPageChecker(h.file)
			close(began)
			if err := c.checkAll(ctx); err != nil {
				return err
			}
			return read(tx)
		})
		if c == nil {
			close(began)
		}
		if err != nil {
			h.checked.Store(false)
		}
		done(err)
	}()
	<-began
	return h
}

// BucketFor returns a top-level bucket in which to get or put one key. Given nil, any key may be changed or deleted.
func (tx Tx) BucketFor(name, key []byte) *bolt.Bucket {
	if tx.unproven {
		c := newPageChecker(tx.file)
		c.way = [][]byte{name, key}
		c.checkTree()
	}
	return tx.Bucket(name)
}
