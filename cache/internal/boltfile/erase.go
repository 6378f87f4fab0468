package boltfile

import (
	"bytes"
	"os"
	"time"
)

// What a commit deletes stays in the file's free pages. Punching holes over them erases it and gives
// the room back to the disk, in place and with no change of format: bbolt never reads a free page.

const (
	// stepTime is how long one step of a Sweep keeps other writers waiting.
	stepTime = 250 * time.Millisecond
	// maxHolePages keeps one system call well within that.
	maxHolePages = 256 << 20 / PageBytes
)

// Sweep is one pass over a file's free pages. Commits may come between its steps.
type Sweep struct {
	// Wipe has the pages overwritten with zeros where the file system makes no holes.
	Wipe bool
	Done bool

	next uint64 // the first page that it has not reached
}

// pageRun is the pages from first up to, and without, end.
type pageRun struct{ first, end uint64 }

// Step goes on with a sweep for a moment. It counts as a write.
func (h *Handle) Step(s *Sweep) error {
	if !h.IsCurrent() {
		return ErrUnavailable
	}
	deadline := time.Now().Add(stepTime)
	return h.view(func(tx Tx) error {
		if s.next == 0 && h.swept && !s.Wipe {
			s.Done = true
			return nil
		}
		// A reader of an earlier commit may still need pages that are free in this one.
		for h.hasReaderBefore(tx.ID()) {
			if time.Now().After(deadline) {
				return nil
			}
			time.Sleep(time.Millisecond)
		}
		began, runs := s.next, freeRuns(h.file, s.next)
		for i := 0; len(runs) > 0 && (i == 0 || time.Now().Before(deadline)); i, runs = i+1, runs[1:] {
			if err := discard(h.file, int64(runs[0].first)*PageBytes, int64(runs[0].end)*PageBytes, s.Wipe); err != nil {
				return err
			}
			s.next = runs[0].end
		}
		if s.Done = len(runs) == 0; s.Done && began == 0 {
			h.swept = true
		}
		return h.file.Sync()
	})
}

// freeRuns lists the free pages from one on, and then what lies past the last page: a commit that failed may have written there.
func freeRuns(file *os.File, from uint64) (runs []pageRun) {
	c := newPageChecker(file)
	last := uint64(1)
	for ids := c.freelist(); len(ids) > 0; ids = ids[8:] {
		id := native.Uint64(ids)
		require(last < id && id < c.pages, "the freelist is out of order")
		if n := len(runs) - 1; n >= 0 && runs[n].end == id && id-runs[n].first < maxHolePages {
			runs[n].end++
		} else if id >= from {
			runs = append(runs, pageRun{id, id + 1})
		}
		last = id
	}
	if c.filePages > c.pages {
		runs = append(runs, pageRun{c.pages, c.filePages})
	}
	return runs
}

func discard(file *os.File, from, to int64, wipe bool) error {
	if punchHole(file, from, to-from) == nil || !wipe {
		return nil
	}
	return zero(file, from, to)
}

// zero reads first, so that it writes only where there is something to erase.
func zero(file *os.File, from, to int64) error {
	zeros := make([]byte, min(to-from, 1<<20))
	found := bytes.Clone(zeros)
	for ; from < to; from += int64(len(zeros)) {
		n := min(to-from, int64(len(zeros)))
		_, err := file.ReadAt(found[:n], from)
		if err != nil || !bytes.Equal(found[:n], zeros[:n]) {
			_, err = file.WriteAt(zeros[:n], from)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// Hollow gives back the room of a blob that is about to be deleted, for when the disk has none for the commit
// that deletes it. It leaves the page with the blob's header, and reports whether there is such a blob.
func (tx Tx) Hollow(parent Tree, key []byte) (found bool) {
	offset, size := parent.locateBlob(key)
	punchWithin(tx.file, offset, size)
	return size > 0
}

// punchWithin gives back the pages that lie wholly within a range. If it cannot, they only keep their room.
func punchWithin(file *os.File, offset, size int64) {
	from, to := (offset+PageBytes-1)/PageBytes*PageBytes, (offset+size)/PageBytes*PageBytes
	if from < to {
		_ = punchHole(file, from, to-from)
	}
}

// Span returns how far the file's pages reach, and how much of that is free, in bytes.
func (h *Handle) Span() (all, free int64, err error) {
	err = h.view(func(tx Tx) error {
		_, _, count := newPageChecker(h.file).freelistHead()
		all, free = tx.Size(), count*PageBytes
		return nil
	})
	return all, free, err
}
