package budget

import (
	"context"

	"rekindle/cache/internal/blocks"
)

// Purge removes one tenant's KV and pins or, given nil, everyone's.
func (b *Budget) Purge(ctx context.Context, tenant *string) error {
	if tenant != nil {
		return b.PurgeNamespaces(ctx, func(ns blocks.Namespace) bool { return ns.Tenant == *tenant })
	}
	return b.Exclusively(ctx, func() error {
		if err := b.store.File.RemoveDamagedFile(); err != nil {
			return err
		}
		if err := b.unpinNamespaces(func(blocks.Namespace) bool { return true }); err != nil {
			return err
		}
		clear(b.indexes)
		b.keepLessons()
		b.writer = blocks.Writer{}
		return b.store.File.Reset()
	})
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

// PurgeTrees removes the nodes that choose names, and all that follows them. Nothing is written while
// choose runs. It rewrites the file, so that no purged byte stays in a free page.
func (b *Budget) PurgeTrees(ctx context.Context, choose func() (roots []uint64, err error)) error {
	return b.Exclusively(ctx, func() error {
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
		return b.compact(ctx)
	})
}
