package budget

import (
	"context"
	"slices"
	"time"

	"rekindle/cache/evict"
	"rekindle/cache/internal/blocks"
)

// The unexported methods here run under the write lock.

// maxCost leaves a tenth of the file for bbolt's own pages and the gaps between payloads.
func (b *Budget) maxCost() int64 { return b.store.File.Room() - b.store.File.Room()/10 }

// room is the most that one tenant can have stored.
func (b *Budget) room(tenant string) int64 {
	if quota := b.opts.Quotas[tenant]; quota > 0 {
		return min(quota, b.maxCost())
	}
	return b.maxCost()
}

func (b *Budget) indexFor(tenant string) *evict.Index {
	return indexIn(b.indexes, tenant, b.opts.Eviction)
}

func indexIn(indexes map[string]*evict.Index, tenant, policy string) *evict.Index {
	if indexes[tenant] == nil {
		indexes[tenant], _ = evict.New(policy) // the caller of Start has checked the name
	}
	return indexes[tenant]
}

func (b *Budget) isIndexed(key uint64) bool {
	for _, x := range b.indexes {
		if x.Has(key) {
			return true
		}
	}
	return false
}

func (b *Budget) indexedBytes() (total int64) {
	for _, x := range b.indexes {
		total += x.Size()
	}
	return total
}

// verdict is what a save says of the next victim, which may be a block of its own.
type verdict int

const (
	deleteIt  verdict = iota
	unindexIt         // it has not been written
	stopEvicting
)

// evict removes leaves until the tenant is within its quota, the store is within its size, and at least extra bytes have gone.
func (b *Budget) evict(tenant string, extra int64, judge func(victim uint64) verdict) error {
	target := b.indexedBytes() - extra
	if target > b.maxCost() {
		// A little more, so that most saves need no commit for eviction. Not much more: every commit lists the free pages.
		target = b.maxCost() - min(b.maxCost()/512, 64<<20)
	}
	var victims []uint64
	for {
		from := b.indexFor(tenant)
		if from.Size() <= b.room(tenant) {
			if b.indexedBytes() <= target {
				break
			}
			from = b.coldestIndex()
		}
		victim, ok := from.Next()
		if !ok {
			break
		}
		v := judge(victim.Key)
		if v == stopEvicting {
			break
		}
		from.Remove(victim.Key)
		if v == deleteIt {
			victims = append(victims, victim.Key)
		}
	}
	if len(victims) > 0 {
		b.BlocksEvicted.Add(int64(len(victims)))
		b.ledger.change(func() { b.ledger.Evicted = time.Now() })
	}
	return b.delete(victims)
}

func (b *Budget) coldestIndex() *evict.Index {
	coldest, lowest, found := b.indexFor(""), evict.Victim{}, false
	for _, x := range b.indexes {
		if victim, ok := x.Next(); ok && (!found || victim.Rank < lowest.Rank) {
			coldest, lowest, found = x, victim, true
		}
	}
	return coldest
}

// expire removes what has gone unused for MaxAge.
func (b *Budget) expire() error {
	if b.opts.MaxAge <= 0 {
		return nil
	}
	cutoff := time.Now().Add(-b.opts.MaxAge)
	var victims []uint64
	for _, x := range b.indexes {
		for idle := x.IdleSince(cutoff); len(idle) > 0; idle = x.IdleSince(cutoff) {
			for _, key := range idle {
				x.Remove(key)
			}
			victims = append(victims, idle...)
		}
	}
	return b.delete(victims)
}

// delete commits removals that the indexes have already made, in the order given: leaves first.
func (b *Budget) delete(keys []uint64) error {
	var staged []uint64
	keys = slices.DeleteFunc(keys, func(key uint64) bool {
		r := b.reservations[key]
		if r != nil {
			staged = append(staged, r.payloads...)
		}
		delete(b.reservations, key)
		return r != nil
	})
	err := b.writer.DeleteStaged(staged)
	if err == nil {
		err = b.writer.Delete(keys)
	}
	if err != nil {
		b.writer = blocks.Writer{} // the indexes no longer describe the file
	}
	return err
}

// walker reads the file's tree, and checks it against the indexes.
func (b *Budget) walker() blocks.Walker {
	return blocks.Walker{Store: b.store, Expected: func(key uint64) (children int) {
		for _, x := range b.indexes {
			children += x.Children(key)
		}
		// The file has neither reservations nor holds.
		for _, r := range b.reservations {
			if r.parent == key {
				children--
			}
		}
		if b.held.has(key) {
			children--
		}
		return children
	}}
}

// deleteTrees makes one commit towards removing the nodes and all that follows them. It returns those that are still there.
func (b *Budget) deleteTrees(roots []uint64) (rest []uint64, err error) {
	keys, rest, err := b.walker().Subtrees(roots)
	if err == nil {
		err = b.cancelReservations(func(r *reservation) bool { return slices.Contains(keys, r.parent) })
	}
	if err != nil {
		return nil, err
	}
	b.releasePins()
	defer b.relocatePins(true)
	return rest, b.unindexAndDelete(keys)
}

func (b *Budget) unindexAndDelete(keys []uint64) error {
	for _, key := range keys {
		for _, x := range b.indexes {
			x.Remove(key)
		}
	}
	return b.delete(keys)
}

// RemoveSnapshots deletes the unpinned ones at these positions along c, and the part of the path that then leads nowhere.
func (b *Budget) RemoveSnapshots(ctx context.Context, c blocks.Chain, positions []int) error {
	if len(positions) == 0 {
		return nil
	}
	if err := b.lockForSave(ctx, false); err != nil {
		return err
	}
	defer b.unlock()
	if b.indexing {
		c.Tokens, positions = slices.Clone(c.Tokens), slices.Clone(positions)
		b.putOff = append(b.putOff, func() error { return b.removeSnapshots(c, positions) })
		return nil
	}
	return b.removeSnapshots(c, positions)
}

func (b *Budget) removeSnapshots(c blocks.Chain, positions []int) error {
	found, path := b.store.Snapshots(c)
	index := b.indexFor(c.Namespace.Tenant)
	var keys []uint64
	for _, snapshot := range found {
		if !slices.Contains(positions, snapshot.Tokens) || b.held.has(snapshot.Node().Key) {
			continue
		}
		index.Remove(snapshot.Node().Key)
		keys = append(keys, snapshot.Node().Key)
	}
	for _, key := range slices.Backward(path) {
		removed := index.Remove(key) // only if it has no children
		if !removed {
			break
		}
		keys = append(keys, key)
	}
	return b.delete(keys)
}
