package cache

import (
	"errors"
	"fmt"
	"slices"

	bolt "go.etcd.io/bbolt"
)

// A piece is a bucket with one value: large values in one bucket are rewritten
// with their neighbours, 3.5 bytes for each new one. The bucket's sequence
// number is the value's length, so its parent says where it lies and how many
// pages it takes, and only the piece's own reader touches those pages.

// pieceHeadBytes come before the value: a page header, one element and its key.
const pieceHeadBytes = pageHeaderBytes + pageElementBytes + 1

var keyData = []byte("d")

func putPieces(tx *bolt.Tx, payload uint64, first int, data []byte) error {
	for piece := range slices.Chunk(data, pieceBytes) {
		if err := putPiece(tx.Bucket(bucketPieces), pieceKey(payload, first), piece); err != nil {
			return err
		}
		first++
	}
	return nil
}

func putPiece(pieces *bolt.Bucket, key, data []byte) error {
	bucket, err := pieces.CreateBucket(key)
	if err != nil {
		return fmt.Errorf("%w: %w", errDamagedFile, err) // ids are never used twice
	}
	return errors.Join(bucket.SetSequence(uint64(len(data))), bucket.Put(keyData, data))
}

// placeOf gives where a piece's bytes lie in the file. The size is 0 if there is no such piece.
func (t tree) placeOf(key []byte) (offset, size int64) {
	head := t.Get(key)
	if head == nil {
		return 0, 0
	}
	offset, size = int64(native.Uint64(head)*t.pageSize), int64(native.Uint64(head[8:]))
	if offset == 0 { // a small bucket lies inside its parent
		offset = t.offset(head) + bucketHeadBytes
	}
	offset += pieceHeadBytes
	require(offset > 0 && size > 0 && size <= pieceBytes && offset <= int64(len(t.file))-size, "a piece lies outside the file")
	return offset, size
}

// readPiece uses pread: bbolt maps its file for random access, which reads a
// large value from a cold disk ten times slower. The copy is also what gets
// verified, so nothing can change it afterwards.
func (h *handle) readPiece(pieces tree, key, into []byte) error {
	offset, size := pieces.placeOf(key)
	if size != int64(len(into)) {
		return errors.New("a piece is missing")
	}
	_, err := h.file.ReadAt(into, offset)
	return err
}

// overflowOf counts the pages after the first that a piece takes.
func overflowOf(size, pageSize uint64) uint64 { return (pieceHeadBytes + size - 1) / pageSize }

func deletePieces(tx *bolt.Tx, payload uint64) error {
	pieces, committed := tx.Bucket(bucketPieces), rootTree(tx)
	for i := 0; ; i++ {
		key := pieceKey(payload, i)
		piece := pieces.Bucket(key)
		if piece == nil {
			return nil
		}
		if id := uint64(piece.Root()); id != 0 { // checkPages leaves this page out, and bbolt frees what it claims
			p := committed.page(id)
			require(p.isLeaf() && p.count() == 1 && native.Uint32(p.element(0)) == 0 &&
				uint64(native.Uint32(p[12:])) == overflowOf(piece.Sequence(), committed.pageSize), "a piece's header is wrong")
		}
		if err := pieces.DeleteBucket(key); err != nil {
			return errors.Join(errDamagedFile, err)
		}
	}
}
