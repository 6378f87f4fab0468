package boltfile

import (
	"context"
	"errors"
	"io"
	"os"

	"github.com/cespare/xxhash/v2"
)

// A damaged file is read without its tree, in which one wrong page hides all below
// it. Every page is tried as a leaf instead. That turns up garbage too, so the caller
// must take only sealed records, and can ask for a blob only by its checksum. Free
// pages are read as well, and their older copies often stand in for a damaged record.

// Longer keys and values are taken for garbage.
const maxScannedKeyBytes, maxScannedValueBytes = 12, 1 << 20

// BlobSum names a blob by its content.
type BlobSum struct {
	XXHash uint64
	Size   int64
}

// Scan is what was found in a damaged file.
type Scan struct {
	// Unreadable is set if the system could not read a part of the file. A later scan may find more.
	Unreadable error

	file   *os.File
	size   int64
	record func(key, value []byte) bool
	blobs  map[BlobSum][]int64 // the offsets of all copies
	tried  map[[2]int64]bool   // by offset and size
	buffer []byte
}

// ScanFile offers record everything that looks like an entry, and record reports whether it was one.
func ScanFile(ctx context.Context, file *os.File, record func(key, value []byte) bool) (*Scan, error) {
	info, err := file.Stat()
	if err != nil {
		return nil, err
	}
	s := &Scan{file: file, size: info.Size(), record: record, blobs: map[BlobSum][]int64{}, tried: map[[2]int64]bool{}, buffer: make([]byte, MaxBlobBytes)}
	run := make([]byte, 256*PageBytes)
	for start := int64(0); start < s.size && ctx.Err() == nil; start += int64(len(run)) {
		whole := s.read(run[:min(int64(len(run)), s.size-start)], start)
		for at := int64(0); at < int64(len(run)) && start+at+PageBytes <= s.size; at += PageBytes {
			page, offset := run[at:at+PageBytes], start+at
			if !whole && !s.read(page, offset) { // so that a bad sector costs only its own page
				continue
			}
			// Either mark will do, since one of them may be what is damaged.
			if native.Uint64(page) == uint64(offset/PageBytes) || native.Uint16(page[8:]) == leafPage {
				s.leaf(page, offset, false)
			}
		}
	}
	return s, ctx.Err()
}

func (s *Scan) read(into []byte, offset int64) bool {
	_, err := s.file.ReadAt(into, offset)
	if err != nil && !errors.Is(err, io.EOF) {
		s.Unreadable = err
	}
	return err == nil
}

// leaf takes what it can from a page's elements. The page's count may be damaged, so it stops after a few that make no sense.
func (s *Scan) leaf(page []byte, offset int64, inline bool) {
	for at, failures := pageHeaderBytes, 0; at+pageElementBytes <= len(page) && failures < 4; at += pageElementBytes {
		e := page[at:]
		keyAt, keyBytes, valueBytes := offset+int64(at)+int64(native.Uint32(e[4:])), int64(native.Uint32(e[8:])), int64(native.Uint32(e[12:]))
		switch {
		case keyBytes == int64(len(keyData)) && at == pageHeaderBytes:
			s.blob(keyAt+keyBytes, valueBytes)
		case keyBytes > 0 && keyBytes <= maxScannedKeyBytes && valueBytes >= 8 && valueBytes <= maxScannedValueBytes && keyAt+keyBytes+valueBytes <= s.size:
			entry := make([]byte, keyBytes+valueBytes)
			if s.read(entry, keyAt) {
				s.entry(entry[:keyBytes], entry[keyBytes:], keyAt+keyBytes, inline)
			}
			continue
		}
		failures++
	}
}

func (s *Scan) entry(key, value []byte, valueAt int64, inline bool) {
	if s.record(key, value) || len(value) < bucketHeadBytes {
		return
	}
	// It may be a bucket. A large blob's says where the blob lies, and a small bucket lies within the value.
	root := int64(native.Uint64(value))
	if root != 0 && len(value) == bucketHeadBytes {
		s.blob(root*PageBytes+blobHeadBytes, int64(native.Uint64(value[8:])))
	} else if root == 0 && !inline {
		s.leaf(value[bucketHeadBytes:], valueAt+bucketHeadBytes, true)
	}
}

func (s *Scan) blob(offset, size int64) {
	if size <= 0 || size > MaxBlobBytes || offset < 0 || offset > s.size-size || s.tried[[2]int64{offset, size}] {
		return
	}
	s.tried[[2]int64{offset, size}] = true
	if s.read(s.buffer[:size], offset) {
		sum := BlobSum{xxhash.Sum64(s.buffer[:size]), size}
		s.blobs[sum] = append(s.blobs[sum], offset)
	}
}

// Has reports whether a blob with this content was found.
func (s *Scan) Has(sum BlobSum) bool {
	_, found := s.blobs[sum]
	return found
}

// Read returns a blob that was found.
func (s *Scan) Read(sum BlobSum) ([]byte, error) {
	data := make([]byte, sum.Size)
	_, err := s.file.ReadAt(data, s.blobs[sum][0])
	return data, err
}

// Release gives back the room of a blob that will not be read again, so that a salvage needs none for a second copy.
func (s *Scan) Release(sum BlobSum) {
	for _, offset := range s.blobs[sum] {
		punchWithin(s.file, offset, sum.Size)
	}
}
