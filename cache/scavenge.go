package cache

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"os"

	"github.com/cespare/xxhash/v2"
)

// The remains of a damaged file are found without its tree, in which one wrong page
// hides all below it. Every page is tried as a leaf instead. That is safe because
// records are sealed and name their pieces by checksum, so nothing unproven is taken.
// Free pages count too, and their older copies often stand in for a damaged record.

type remains struct {
	file   *os.File
	size   int64
	nodes  map[uint64][]*node // every copy that was found
	spaces map[uint64]space
	used   map[uint64]int64
	pieces map[pieceSum]int64 // offsets
	tried  map[[2]int64]bool
	buffer []byte
}

type pieceSum struct {
	sum  uint64
	size int64
}

func scavenge(ctx context.Context, file *os.File) (*remains, error) {
	info, err := file.Stat()
	if err != nil {
		return nil, err
	}
	r := &remains{
		file: file, size: info.Size(), buffer: make([]byte, pieceBytes), nodes: map[uint64][]*node{},
		spaces: map[uint64]space{}, used: map[uint64]int64{}, pieces: map[pieceSum]int64{}, tried: map[[2]int64]bool{},
	}
	run := make([]byte, 256*pageBytes)
	for start := int64(0); start < r.size && ctx.Err() == nil; start += int64(len(run)) {
		n, err := file.ReadAt(run, start)
		if err != nil && !errors.Is(err, io.EOF) {
			clear(run[n:]) // a bad sector costs its neighbours
			n = len(run)
		}
		for at := 0; at+pageBytes <= n; at += pageBytes {
			page, offset := run[at:at+pageBytes], start+int64(at)
			// Either mark will do, since one of them may be what is damaged.
			if native.Uint64(page) == uint64(offset/pageBytes) || native.Uint16(page[8:]) == leafPage {
				r.leaf(page, offset, false)
			}
		}
	}
	return r, ctx.Err()
}

// leaf takes what it can from the elements of a page, whose count it does not rely on.
func (r *remains) leaf(page []byte, offset int64, inline bool) {
	const maxRecordBytes = 1 << 20
	for at, failures := pageHeaderBytes, 0; at+pageElementBytes <= len(page) && failures < 4; at += pageElementBytes {
		e := page[at:]
		keyAt, keyBytes, valueBytes := offset+int64(at)+int64(native.Uint32(e[4:])), int64(native.Uint32(e[8:])), int64(native.Uint32(e[12:]))
		switch {
		case keyBytes == int64(len(keyData)) && at == pageHeaderBytes:
			r.piece(keyAt+keyBytes, valueBytes)
		case keyBytes > 0 && keyBytes <= int64(len(pieceKey(0, 0))) && valueBytes >= 8 && valueBytes <= maxRecordBytes && keyAt+keyBytes+valueBytes <= r.size:
			entry := make([]byte, keyBytes+valueBytes)
			if _, err := r.file.ReadAt(entry, keyAt); err == nil {
				r.entry(entry[:keyBytes], entry[keyBytes:], keyAt+keyBytes, inline)
			}
			continue
		}
		failures++
	}
}

func (r *remains) entry(key, value []byte, valueAt int64, inline bool) {
	if len(key) == 8 && r.record(key, value) || len(value) < bucketHeadBytes {
		return
	}
	// It may be a bucket. A small one lies within its value, and a large piece's says where that is.
	switch root := int64(native.Uint64(value)); {
	case root != 0 && len(value) == bucketHeadBytes:
		r.piece(root*pageBytes+pieceHeadBytes, int64(native.Uint64(value[8:])))
	case root == 0 && !inline:
		r.leaf(value[bucketHeadBytes:], valueAt+bucketHeadBytes, true)
	}
}

func (r *remains) record(key, value []byte) bool {
	id := binary.BigEndian.Uint64(key)
	if len(value) == 8 {
		r.used[id] = max(r.used[id], int64(binary.BigEndian.Uint64(value)))
		return true
	}
	var sp space
	if bytes.HasPrefix(value, []byte("{")) && unsealJSON(value, &sp) == nil && sp.namespace().root().key == id {
		if !sp.Used.Before(r.spaces[id].Used) {
			r.spaces[id] = sp
		}
		return true
	}
	n := &node{}
	if n.decode(value) != nil {
		return false
	}
	r.nodes[n.key] = append(r.nodes[n.key], n)
	return true
}

func (r *remains) piece(offset, size int64) {
	if size <= 0 || size > pieceBytes || offset < 0 || offset > r.size-size || r.tried[[2]int64{offset, size}] {
		return
	}
	r.tried[[2]int64{offset, size}] = true
	if _, err := r.file.ReadAt(r.buffer[:size], offset); err == nil {
		r.pieces[pieceSum{xxhash.Sum64(r.buffer[:size]), size}] = offset
	}
}

// whole returns a copy of a node of which every piece was found, or nil.
func (r *remains) whole(key uint64) (found *node) {
	for _, n := range r.nodes[key] {
		lacking := false
		for _, e := range piecesOf(n, "") {
			_, ok := r.pieces[pieceSum{n.sums[e.first], e.size}]
			lacking = lacking || !ok
		}
		if !lacking && (found == nil || n.created > found.created) {
			found = n
		}
	}
	return found
}

// read returns a piece of a node that whole has given.
func (r *remains) read(e extent) ([]byte, error) {
	data := make([]byte, e.size)
	_, err := r.file.ReadAt(data, r.pieces[pieceSum{e.node.sums[e.first], e.size}])
	return data, err
}
