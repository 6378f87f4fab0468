package cache

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/dustin/go-humanize"

	"rekindle/cache/internal/budget"
)

// orDefaultSize takes a share of the whole disk, not of what is free, so that the size is the same at every start.
func (s *Store) orDefaultSize(size int64) int64 {
	return cmp.Or(size, max(budget.MeasureDisk(s.opts.Dir, 0).Total/5, 20<<30))
}

// SetMinFree replaces Options.MinFree.
func (s *Store) SetMinFree(bytes int64) { s.budget.SetMinFree(bytes) }

// DescribeRoom says in words how large the store may grow, and why.
func (s *Store) DescribeRoom() string {
	c, limit := s.Counters(), s.blocks.File.Limit()+s.history.File.Limit()
	if c.MaxBytes < limit {
		return fmt.Sprintf("may take %s, which leaves %s of its disk free (min_free); max_size is %s", inUnits(c.MaxBytes), inUnits(c.MinFree), inUnits(limit))
	}
	return fmt.Sprintf("may take %s (max_size), and leaves %s of its disk free (min_free)", inUnits(limit), inUnits(c.MinFree))
}

func inUnits(bytes int64) string { return humanize.IBytes(uint64(bytes)) }

// awaitRoom briefly waits for eviction on a full disk, so that the caller can write its own files in the directory.
func (s *Store) awaitRoom() {
	if disk := s.budget.Disk(); disk.Free < disk.MinFree {
		ctx, cancel := context.WithTimeout(context.Background(), 2*time.Second)
		defer cancel()
		_ = s.budget.Upkeep(ctx) // the upkeep in the background goes on, and reports any failure
	}
}

// CheckDisk fails if the disk has no room for the store, although the store has evicted what it can.
func (s *Store) CheckDisk(ctx context.Context) error {
	disk := s.budget.Disk()
	if disk.Free < disk.MinFree {
		s.blocks.Report("tidy the store", s.budget.Upkeep(ctx))
		disk = s.budget.Disk()
	}
	if disk.Free >= disk.MinFree && s.blocks.File.Room() >= min(s.blocks.File.Limit(), MinSize) {
		return nil
	}
	return fmt.Errorf("the disk of %s has %s free and cache.min_free is %s, so the store cannot grow; free some room, lower cache.min_free, or set another cache.dir",
		s.opts.Dir, inUnits(disk.Free), inUnits(disk.MinFree))
}
