package boltfile

import (
	"errors"
	"fmt"

	bolt "go.etcd.io/bbolt"
)

// A blob is a large value in a nested bucket of its own. Large values that share a
// bucket are rewritten with their neighbours, 3.5 bytes for each new one. The bucket's
// sequence number is the value's length, so its parent says where it lies and how many
// pages it takes, and only the blob's own reader touches those pages.

// MaxBlobBytes is small because each blob needs a run of free pages, and shorter runs are easier to find.
const MaxBlobBytes = 2 << 20

// blobHeadBytes come before the value: a page header, one element and its key.
const blobHeadBytes = pageHeaderBytes + pageElementBytes + 1

var keyData = []byte("d")

// PutBlob adds a blob under a key that has never been used.
func PutBlob(parent *bolt.Bucket, key, data []byte) error {
	bucket, err := parent.CreateBucket(key)
	if err != nil {
		return fmt.Errorf("%w: %w", ErrDamaged, err)
	}
	return errors.Join(bucket.SetSequence(uint64(len(data))), bucket.Put(keyData, data))
}

// locateBlob gives where a blob's bytes lie in the file. The size is 0 if there is no such blob.
func (t Tree) locateBlob(key []byte) (offset, size int64) {
	head := t.Get(key)
	if head == nil {
		return 0, 0
	}
	offset, size = int64(native.Uint64(head)*t.pageSize), int64(native.Uint64(head[8:]))
	if offset == 0 { // a small bucket lies inside its parent
		offset = t.offset(head) + bucketHeadBytes
	}
	offset += blobHeadBytes
	require(offset > 0 && size > 0 && size <= MaxBlobBytes && offset <= int64(len(t.file))-size, "a blob lies outside the file")
	return offset, size
}

// ReadBlob fills the buffers, which together must have the blob's length. It uses pread: bbolt maps
// its file for random access, which reads a large value from a cold disk ten times
// slower. And once the caller has verified a copy, nothing can change it.
func (tx Tx) ReadBlob(parent Tree, key []byte, into Buffers) error {
	offset, size := parent.locateBlob(key)
	if size != into.Size() {
		return errors.New("a blob is missing")
	}
	return readScattered(tx.file, into, offset)
}

// overflowOf counts the pages after the first that a blob takes.
func overflowOf(size, pageSize uint64) uint64 { return (blobHeadBytes + size - 1) / pageSize }

// DeleteBlob reports whether there was one.
func (tx Tx) DeleteBlob(parent *bolt.Bucket, key []byte) (found bool, err error) {
	blob := parent.Bucket(key)
	if blob == nil {
		return false, nil
	}
	// bbolt frees as many pages as this header claims, and checkPages has not read it.
	if id := uint64(blob.Root()); id != 0 {
		committed := tx.root()
		p := committed.page(id)
		require(p.isLeaf() && p.count() == 1 && native.Uint32(p.element(0)) == 0 &&
			uint64(native.Uint32(p[12:])) == overflowOf(blob.Sequence(), committed.pageSize), "a blob's header is wrong")
	}
	if err := parent.DeleteBucket(key); err != nil {
		return false, errors.Join(ErrDamaged, err)
	}
	return true, nil
}
