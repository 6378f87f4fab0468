package cache

import (
	"cmp"
	"context"
	"slices"

	bolt "go.etcd.io/bbolt"
)

// bbolt places the pieces of one commit in random order, and a cold disk read
// in that order is about three times slower than one that the kernel can read
// ahead of. So long stretches of cold pieces are first read into the page cache
// in the file's order. All this is a hint: the read that counts comes after it.

const (
	minStretchBytes = 4 << 20
	maxGapBytes     = 256 << 10
)

// coldPiece is a piece of extents[extent] that is not in the page cache.
type coldPiece struct {
	extent   int
	from, to int64
}

// prefetch is one load's pass over its cold stretches.
type prefetch struct {
	path   string
	pieces []coldPiece // in the order of reading
	// warm has a channel for each extent that the pass covers, closed once it has.
	warm map[int]chan struct{}
}

func (s *Store) planPrefetch(extents []extent) (p prefetch) {
	var bytes int64
	for _, e := range extents {
		bytes += e.size
	}
	if bytes < minStretchBytes {
		return p
	}
	var cold []coldPiece
	_ = s.db.view(func(_ *handle, tx *bolt.Tx) error { // the reads meet any failure again
		pieces := rootTree(tx).bucket(bucketPieces)
		for i, e := range extents {
			for n := 0; e.pack == "" && n < piecesIn(e.size); n++ {
				from, size := pieces.placeOf(pieceKey(e.node.payload, e.first+n))
				if size > 0 && !isResident(pieces.file[from+size/2:]) {
					cold = append(cold, coldPiece{i, from, from + size})
				}
			}
		}
		return nil
	})
	p.path, p.pieces, p.warm = s.db.path, slices.Concat(stretchesOf(cold)...), map[int]chan struct{}{}
	for _, piece := range p.pieces {
		p.warm[piece.extent] = make(chan struct{})
	}
	return p
}

// stretchesOf groups pieces that lie end to end. The stretch that is needed first comes first.
func stretchesOf(cold []coldPiece) (stretches [][]coldPiece) {
	slices.SortFunc(cold, func(a, b coldPiece) int { return cmp.Compare(a.from, b.from) })
	for len(cold) > 0 {
		n := 1
		for n < len(cold) && cold[n].from-cold[n-1].to <= maxGapBytes {
			n++
		}
		if cold[n-1].to-cold[0].from >= minStretchBytes {
			stretches = append(stretches, cold[:n])
		}
		cold = cold[n:]
	}
	slices.SortFunc(stretches, func(a, b []coldPiece) int { return cmp.Compare(a[0].extent, b[0].extent) })
	return stretches
}

func (p prefetch) run(ctx context.Context) {
	left := map[int]int{}
	for _, piece := range p.pieces {
		left[piece.extent]++
	}
	warmer := newPageWarmer(p.path)
	defer warmer.close()
	var at int64
	for _, piece := range p.pieces {
		if at > piece.from || piece.from-at > maxGapBytes { // a small gap is read through, to keep the stream going
			at = piece.from
		}
		if ctx.Err() == nil {
			warmer.warm(at, piece.to)
		}
		at = piece.to
		if left[piece.extent]--; left[piece.extent] == 0 {
			close(p.warm[piece.extent])
		}
	}
}
