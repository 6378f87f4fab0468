package budget

import (
	"cmp"
	"errors"
	"io/fs"
	"path/filepath"
	"slices"
	"time"

	"rekindle/cache/internal/blocks"
	"rekindle/internal/portable"
)

// No commit spans kv.db and the pins' files. So an import writes down its pins before it commits
// its KV, and after a kill in between, the next start makes them before anything is evicted.
// The methods here run under the write lock.

// NewPin is a pin that comes with an import.
type NewPin struct {
	Name   string         `json:"name"`
	Chains []blocks.Chain `json:"chains"`
}

// pendingPins are those of an import that is being committed.
type pendingPins struct {
	Pins    []NewPin  `json:"pins"`
	Created time.Time `json:"created"`
	Ends    []uint64  `json:"ends"` // the store has all these keys once the commit has been made
}

// endKeys lists those of the nodes that none of the others follows.
func endKeys(nodes []*blocks.Node) (keys []uint64) {
	followed := map[uint64]bool{}
	for _, n := range nodes {
		followed[n.Parent] = true
	}
	for _, n := range nodes {
		if !followed[n.Key] {
			keys = append(keys, n.Key)
		}
	}
	return keys
}

func (b *Budget) pendingPinsPath() string { return filepath.Join(b.pinDir(), "import.pending") }

func (b *Budget) writePendingPins(pending pendingPins) error {
	if len(pending.Pins) == 0 {
		return nil
	}
	return writeSealed(b.pendingPinsPath(), pending)
}

func (b *Budget) removePendingPins() error { return portable.RemoveIfThere(b.pendingPinsPath()) }

// makePins follows the commit.
func (b *Budget) makePins(pending pendingPins) (err error) {
	for _, in := range pending.Pins {
		p := &pin{PinRecord: PinRecord{Name: in.Name, Created: pending.Created}}
		for _, c := range in.Chains {
			stored, _, _ := b.survey(c) // it is as whole as the sender's
			p.Chains = append(p.Chains, stored)
		}
		err = cmp.Or(err, b.holdPin(p, 0, nil))
	}
	return cmp.Or(err, b.removePendingPins())
}

// resumePendingPins follows each reading of the indexes.
func (b *Budget) resumePendingPins() error {
	var pending pendingPins
	err := readSealed(b.pendingPinsPath(), &pending)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil || slices.ContainsFunc(pending.Ends, func(key uint64) bool { return !b.isIndexed(key) }) {
		return cmp.Or(err, b.removePendingPins())
	}
	return b.makePins(pending)
}
