package budget

import (
	"context"
	"errors"

	"rekindle/cache/internal/blocks"
	"rekindle/cache/internal/boltfile"
)

// Purge removes one tenant's KV and pins or, given nil, everyone's.
func (b *Budget) Purge(ctx context.Context, tenant *string) error {
	if tenant != nil {
		return b.PurgeNamespaces(ctx, func(ns blocks.Namespace) bool { return ns.Tenant == *tenant })
	}
	// The file is deleted, so it need not be indexed, repaired or even open. That may be impossible on a full disk.
	b.startup.cancel()
	<-b.startup.done
	if err := b.lock(ctx); err != nil {
		return err
	}
	defer b.unlock()
	if err := b.store.File.RemoveDamagedFile(); err != nil {
		return err
	}
	if err := b.unpinNamespaces(func(blocks.Namespace) bool { return true }); err != nil {
		return err
	}
	b.indexing, b.writer, b.startup.replay, b.startup.indexes = false, blocks.Writer{}, nil, nil
	clear(b.indexes)
	b.noteLessons()
	return b.store.File.Reset()
}

// PurgeNamespaces removes their KV and their pins.
func (b *Budget) PurgeNamespaces(ctx context.Context, which func(blocks.Namespace) bool) error {
	return b.PurgeTrees(ctx, func() (roots []uint64, err error) {
		if err := b.unpinNamespaces(which); err != nil {
			return nil, err
		}
		spaces, err := b.store.Spaces()
		for key, ns := range spaces {
			if which(ns) {
				roots = append(roots, key)
			}
		}
		return roots, err
	})
}

// PurgeTrees removes the nodes that choose names, and all that follows them. Nothing is written while choose
// runs, and it runs again if a repair comes in between. Then all free pages are erased, so that no purged byte stays.
func (b *Budget) PurgeTrees(ctx context.Context, choose func() (roots []uint64, err error)) error {
	if b.overRoom() { // a small purge may free less than its commit needs
		b.store.Report("tidy the store", b.Upkeep(ctx))
	}
	for metDamage := false; ; {
		var indexings int
		err := b.Exclusively(ctx, func() error {
			// It is still there only after a repair that failed, and the next attempt would bring the KV back.
			if err := b.store.File.RemoveDamagedFile(); err != nil {
				return err
			}
			roots, err := choose()
			if err != nil {
				return err
			}
			if err := b.deleteTrees(roots); err != nil {
				return err
			}
			b.keepLessons() // they name blocks
			indexings = b.indexings
			return nil
		})
		if err == nil {
			err = b.sweep(ctx, &boltfile.Sweep{Wipe: true}, &indexings)
		}
		if errors.Is(err, boltfile.ErrUnavailable) && !metDamage {
			metDamage = true // the next round begins with the repair
		} else if !errors.Is(err, errReindexed) {
			return err
		}
	}
}
