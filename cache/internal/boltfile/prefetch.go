package boltfile

import (
	"cmp"
	"context"
	"iter"
	"slices"
)

// bbolt places the blobs of one commit in random order, and a cold disk read
// in that order is about three times slower than one that the kernel can read
// ahead of. So long stretches of cold blobs are first read into the page cache
// in the file's order. All this is a hint: the read that counts comes after it.

const (
	minStretchBytes = 4 << 20
	maxGapBytes     = 256 << 10
)

// coldBlob is a blob that is not in the page cache.
type coldBlob struct {
	group    int
	from, to int64
}

// Prefetch is one pass over the cold stretches that a reader will need.
type Prefetch struct {
	path  string
	blobs []coldBlob // in the order of reading
	// Warm has a channel for each group that the pass covers. Run closes it once it has.
	Warm map[int]chan struct{}
}

// PlanPrefetch takes the keys of blobs, each with the number of its group. The reader needs the groups in rising order.
func (f *File) PlanPrefetch(bucket []byte, totalBytes int64, keys iter.Seq2[int, []byte]) Prefetch {
	if totalBytes < minStretchBytes {
		return Prefetch{}
	}
	var cold []coldBlob
	_ = f.View(func(tx Tx) error { // the reads meet any failure again
		blobs := tx.Tree(bucket)
		for group, key := range keys {
			from, size := blobs.locateBlob(key)
			if size > 0 && !isResident(blobs.file[from+size/2:]) {
				cold = append(cold, coldBlob{group, from, from + size})
			}
		}
		return nil
	})
	p := Prefetch{f.Path, slices.Concat(stretchesOf(cold)...), map[int]chan struct{}{}}
	for _, blob := range p.blobs {
		p.Warm[blob.group] = make(chan struct{})
	}
	return p
}

// stretchesOf groups blobs that lie end to end. The stretch that is needed first comes first.
func stretchesOf(cold []coldBlob) (stretches [][]coldBlob) {
	slices.SortFunc(cold, func(a, b coldBlob) int { return cmp.Compare(a.from, b.from) })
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
	slices.SortFunc(stretches, func(a, b []coldBlob) int { return cmp.Compare(a[0].group, b[0].group) })
	return stretches
}

// Run closes every channel of Warm, even if ctx ends.
func (p Prefetch) Run(ctx context.Context) {
	left := map[int]int{}
	for _, blob := range p.blobs {
		left[blob.group]++
	}
	warmer := newPageWarmer(p.path)
	defer warmer.close()
	var at int64
	for _, blob := range p.blobs {
		if at > blob.from || blob.from-at > maxGapBytes { // a small gap is read through, to keep the stream going
			at = blob.from
		}
		if ctx.Err() == nil {
			warmer.warm(at, blob.to)
		}
		at = blob.to
		left[blob.group]--
		if left[blob.group] == 0 {
			close(p.Warm[blob.group])
		}
	}
}
