package budget

import (
	"cmp"
	"context"
	"errors"
	"math"
	"path/filepath"
	"time"

	"github.com/shirou/gopsutil/v4/disk"

	"rekindle/cache/internal/boltfile"
)

// maxFreePages is the bytes of free pages that are always left in the file. Their list adds 32 MiB to each commit.
const maxFreePages = 16 << 30

// errReindexed ends a purge whose file may have been replaced by a repair, which can bring deleted blocks back.
var errReindexed = errors.New("the file has been indexed again")

// Disk describes the file system that the store is on, in bytes. It is zero if the system does not tell.
type Disk struct {
	Total, Free int64
	MinFree     int64 // what the store leaves free
}

// MeasureDisk describes the file system of dir. A minFree of 0 means a twentieth of it, up to 5 GiB.
func MeasureDisk(dir string, minFree int64) Disk {
	usage, err := disk.Usage(dir)
	if err != nil || usage.Total == 0 {
		return Disk{}
	}
	total := int64(min(usage.Total, math.MaxInt64/4))
	return Disk{total, int64(min(usage.Free, uint64(total))), cmp.Or(minFree, min(total/20, 5<<30))}
}

// spare is how much more may be written. It is negative if the disk has less free than it should.
func (d Disk) spare() int64 {
	if d.Total == 0 {
		return math.MaxInt64 / 2
	}
	return d.Free - d.MinFree
}

// Disk measures the store's disk.
func (b *Budget) Disk() Disk { return MeasureDisk(filepath.Dir(b.store.File.Path), b.minFree.Load()) }

// SetMinFree replaces Options.MinFree.
func (b *Budget) SetMinFree(bytes int64) {
	b.minFree.Store(bytes)
	b.store.RequestUpkeep()
}

// measureRoom tells the file how much of the disk it may take. It runs under the write lock, so that the file is at rest.
func (b *Budget) measureRoom() {
	file := b.store.File
	file.SetRoom(file.Size() + file.DamagedSize() + b.Disk().spare())
}

// overRoom is true after something else has filled the disk, or the size has been lowered.
func (b *Budget) overRoom() bool {
	file := b.store.File
	return b.Disk().spare() < 0 || file.Size() > file.Limit()+file.Limit()/16
}

// mayCopy reports whether the disk has room for a second copy of what is stored.
func (b *Budget) mayCopy() bool { return b.Disk().spare() > b.indexedBytes()+b.indexedBytes()/8 }

// HasRoomBeside reports whether the disk can hold so many bytes of an import in a file of their own, while they also go into the store.
// The store must not have to shrink for them.
func (b *Budget) HasRoomBeside(bytes int64) bool {
	file := b.store.File
	left := b.Disk().spare() - bytes
	return left >= 0 && file.Size()+left >= min(file.Limit(), 2*(file.Size()+bytes))
}

// giveBack returns the free pages' room to the disk, once eviction has brought the blocks within theirs.
func (b *Budget) giveBack(ctx context.Context) error {
	if b.overRoom() {
		if err := b.sweep(ctx, &boltfile.Sweep{}, nil); err != nil {
			return err
		}
	}
	return b.Exclusively(ctx, func() error { return b.shorten(ctx) })
}

// shorten rewrites a file that is longer than a lowered max_size, or mostly free pages. Holes take no room,
// but every commit lists them. The copy is then smaller than what has been removed.
func (b *Budget) shorten(ctx context.Context) error {
	span, free, err := b.writer.Span()
	if err != nil {
		return err
	}
	file, disk := b.store.File, b.Disk()
	mostlyFree := free > span/2 && free > min(maxFreePages, cmp.Or(disk.Total/4, maxFreePages))
	switch {
	case (mostlyFree || span > file.Limit()+file.Limit()/16) && b.mayCopy():
		return b.compact(ctx)
	case mostlyFree && disk.spare() >= 0 && file.Size() < span/2 && !file.HasDamagedFile(): // the size shows that holes can be made
		// The salvage would bring back what is still in a free page, such as the blocks of a purge that is under way.
		for sweep := (boltfile.Sweep{Wipe: true}); !sweep.Done; {
			if err := cmp.Or(ctx.Err(), b.writer.Sweep(&sweep)); err != nil {
				return err
			}
		}
		if err := b.writer.SetAside(); err != nil {
			return err
		}
		b.ledger.spend(b.indexedBytes(), time.Now())
		return b.prepare(ctx)
	}
	return nil
}

func (b *Budget) warnIfShort() {
	if d := b.Disk(); d.spare() < 0 && b.opts.Log != nil && time.Since(b.warnedOfDisk) > time.Hour {
		b.warnedOfDisk = time.Now()
		b.opts.Log.Warn("the cache's disk has less free than cache.min_free, so the store gives room back", "free", size(d.Free), "min_free", size(d.MinFree))
	}
}

// sweep punches holes over the free pages, and lets saves commit between its steps.
// If indexings is not nil, it fails with errReindexed unless Budget.indexings stays at that count.
func (b *Budget) sweep(ctx context.Context, s *boltfile.Sweep, indexings *int) (err error) {
	for !s.Done && err == nil {
		err = b.Exclusively(ctx, func() error {
			if indexings != nil && *indexings != b.indexings {
				return errReindexed
			}
			defer b.measureRoom()
			return cmp.Or(ctx.Err(), b.writer.Sweep(s))
		})
	}
	return err
}

// Compact rewrites the file without its free pages. If the disk has no room for a second copy, it erases them in place.
func (b *Budget) Compact(ctx context.Context) error {
	var copied bool
	err := b.Exclusively(ctx, func() error {
		if copied = b.mayCopy(); copied {
			return b.compact(ctx)
		}
		return nil
	})
	if err != nil || copied {
		return err
	}
	return b.sweep(ctx, &boltfile.Sweep{Wipe: true}, nil)
}
