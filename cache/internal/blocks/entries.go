package blocks

import (
	"cmp"
	"context"
	"encoding/binary"
	"fmt"
	"slices"

	"rekindle/cache/internal/boltfile"
)

// Entry is what eviction needs to know of a node.
type Entry struct {
	Key, Parent uint64
	Tenant      string
	Cost        int64
	Used        int64 // when it was saved, or last ended a chain that was used, in Unix nanoseconds
}

// EachEntry visits every node of a file whose pages have been checked, parents first. It takes a while in a large store.
func EachEntry(ctx context.Context, tx boltfile.Tx, visit func(Entry)) error {
	spaces, err := allSpaces(tx)
	if err != nil {
		return err
	}
	type entry struct {
		key, parent, space uint64
		cost, used         int64
	}
	var entries []entry // in the order of their keys
	uses := tx.Bucket(bucketUsed).Cursor()
	usedKey, usedAt := uses.First()
	err = tx.Bucket(bucketNodes).ForEach(func(k, v []byte) error {
		var n Node
		if _, err := n.decodeHead(v); err != nil {
			return err
		}
		if n.Key != binary.BigEndian.Uint64(k) {
			return errMisplaced
		}
		e := entry{n.Key, n.Parent, n.Space, n.Cost(), n.Created}
		for usedKey != nil && string(usedKey) < string(k) {
			usedKey, usedAt = uses.Next()
		}
		if string(usedKey) == string(k) && len(usedAt) == 8 {
			e.used = max(e.used, int64(binary.BigEndian.Uint64(usedAt)))
		}
		entries = append(entries, e)
		return ctx.Err()
	})
	visited := make([]bool, len(entries))
	var way []int // from a node up to the first ancestor that has been visited
	for start := 0; start < len(entries) && err == nil; start++ {
		way = way[:0]
		for at, found := start, true; found && !visited[at]; {
			e := entries[at]
			visited[at], way = true, append(way, at)
			at, found = slices.BinarySearchFunc(entries, e.parent, func(e entry, key uint64) int { return cmp.Compare(e.key, key) })
			if _, hasSpace := spaces[e.space]; !hasSpace || !found && e.parent != e.space {
				return fmt.Errorf("%w: a block has lost its parent or its namespace", boltfile.ErrDamaged)
			}
		}
		for _, at := range slices.Backward(way) {
			e := entries[at]
			visit(Entry{e.key, e.parent, spaces[e.space].Tenant, e.cost, e.used})
		}
		err = ctx.Err()
	}
	return err
}

// Staged lists the payloads whose nodes are not committed, in a file whose pages have been checked.
func Staged(tx boltfile.Tx) (payloads []uint64) {
	staged := tx.Bucket(bucketStaged).Cursor()
	for k, _ := staged.First(); k != nil; k, _ = staged.Next() {
		payloads = append(payloads, binary.BigEndian.Uint64(k))
	}
	return payloads
}
