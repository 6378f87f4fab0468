package budget

import (
	"cmp"
	"context"
	"errors"
	"slices"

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
	if err := cmp.Or(b.store.File.RemoveDamagedFile(), b.removePendingPins()); err != nil {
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
	return b.PurgeTrees(ctx, func(spaces map[uint64]blocks.Namespace, _ blocks.Walker) (roots []uint64, err error) {
		for key, ns := range spaces {
			if which(ns) {
				roots = append(roots, key)
			}
		}
		return roots, b.unpinNamespaces(which)
	})
}

// Chooser names the nodes to purge, given the stored namespaces by their keys. Saves wait while it runs.
type Chooser func(spaces map[uint64]blocks.Namespace, tree blocks.Walker) (roots []uint64, err error)

// PurgeTrees removes the nodes that choose names, and all that follows them. Then all free pages are erased, so that
// no purged byte stays. Saves commit between its steps. choose runs again if a repair comes in between.
func (b *Budget) PurgeTrees(ctx context.Context, choose Chooser) error {
	if b.overRoom() { // a small purge may free less than its commit needs
		b.store.Report("tidy the store", b.Upkeep(ctx))
	}
	for metDamage := false; ; {
		err := b.purgeOnce(ctx, choose)
		if errors.Is(err, boltfile.ErrUnavailable) && !metDamage {
			metDamage = true // the next round begins with the repair
		} else if !errors.Is(err, errReindexed) {
			return err
		}
	}
}

func (b *Budget) purgeOnce(ctx context.Context, choose Chooser) error {
	var roots []uint64
	var indexings int
	step := func() (err error) {
		if indexings != b.indexings {
			return errReindexed
		}
		if roots, err = b.deleteTrees(roots); err == nil && len(roots) == 0 {
			b.keepLessons() // they name blocks
		}
		return err
	}
	err := b.Exclusively(ctx, func() (err error) {
		if roots, err = b.beginPurge(choose); err != nil {
			return err
		}
		indexings = b.indexings
		return step()
	})
	for err == nil && len(roots) > 0 && ctx.Err() == nil {
		err = b.Exclusively(ctx, step)
	}
	if err := cmp.Or(err, ctx.Err()); err != nil {
		return err
	}
	return b.sweep(ctx, &boltfile.Sweep{Wipe: true}, &indexings)
}

// beginPurge runs under the write lock.
func (b *Budget) beginPurge(choose Chooser) (roots []uint64, err error) {
	// It is still there only after a repair that failed, and the next attempt would bring the KV back.
	if err := b.store.File.RemoveDamagedFile(); err != nil {
		return nil, err
	}
	var known []uint64
	for _, x := range b.indexes {
		known = slices.AppendSeq(known, x.Roots())
	}
	spaces, err := b.walker().Spaces(known)
	if err != nil {
		return nil, err
	}
	if roots, err = choose(spaces, b.walker()); err != nil {
		return nil, err
	}
	// A snapshot that is streaming in has pieces in the file, which no edge leads to. Those of other requests go on.
	return roots, b.cancelReservations((*reservation).mayBePurged)
}
