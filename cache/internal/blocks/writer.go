package blocks

import (
	"context"
	"errors"
	"slices"
	"time"

	bolterrors "go.etcd.io/bbolt/errors"

	"rekindle/cache/internal/boltfile"
)

// MaxHeads is how many chains a namespace remembers as its latest.
const MaxHeads = 32

// ErrFileFull means that a commit found no run of free pages long enough for its data.
var ErrFileFull = bolterrors.ErrMaxSizeReached

// Writer changes one opening of the file, and fails once that has been replaced.
// So two are equal only if what was read through one still holds for the other.
type Writer struct {
	store *Store
	file  *boltfile.Handle
}

// IsCurrent is false of the zero Writer, and of one whose file has been replaced.
func (w Writer) IsCurrent() bool { return w.file.IsCurrent() }

// IsUnsuspected reports whether w is current, and nothing has cast doubt on its file's pages.
func (w Writer) IsUnsuspected() bool { return w.file.IsUnsuspected() }

// BatchBytes is where a commit should end. It is small in a small file, which has few long runs of free pages.
func (s *Store) BatchBytes() int64 { return min(boltfile.MaxCommitBytes, max(s.File.Room()/8, 1)) }

// Pending is a node that is not committed yet.
type Pending struct {
	*Node
	Data []byte // nil for a node without a payload, or whose payload is staged
}

// Batch is the next part of a chain.
type Batch struct {
	Chain    Chain
	Path     []uint64  // the chain's keys, from its start to the end of Nodes
	Nodes    []Pending // parents first; none, if the chain is only to be marked as used
	Outgrown uint64    // a short block that the first of Nodes extends and replaces, or 0
	At       time.Time
}

// Commit stores a batch, and records that the chain was used.
func (w Writer) Commit(b Batch) error {
	var size int
	for _, p := range b.Nodes {
		size += len(p.Data)
	}
	return w.grow(size, func(tx boltfile.Tx) error {
		for _, p := range b.Nodes {
			if err := putNode(tx, p); err != nil {
				return err
			}
		}
		// It has children only if the namespace was also saved with shorter blocks.
		if b.Outgrown != 0 && !hasChildren(tx, b.Outgrown) {
			if err := deleteNode(tx, b.Outgrown); err != nil {
				return err
			}
		}
		return errors.Join(putUse(tx, b.Path[len(b.Path)-1], b.At), putSpace(tx, b))
	})
}

// Stage commits the next part of a payload that is too large for one commit; n.Sums must
// end with its checksums. Until its node is committed the payload is marked, so that a crash leaks nothing.
func (w Writer) Stage(n *Node, data []byte) error {
	first := len(n.Sums) - piecesIn(int64(len(data)))
	return w.grow(len(data), func(tx boltfile.Tx) (err error) {
		if first == 0 {
			n.Payload, err = nextPayload(tx)
		}
		return errors.Join(err, stage(tx, n.Payload, first, data))
	})
}

func (w Writer) grow(size int, fn func(boltfile.Tx) error) error {
	if size > PieceBytes && w.IsCurrent() {
		defer w.file.WriteBehind()()
	}
	return w.file.UpdateWithinSize(fn)
}

// Has reports whether the file has a node with this key.
func (w Writer) Has(key uint64) (found bool, err error) {
	err = w.store.File.View(func(tx boltfile.Tx) error {
		found = tx.Tree(bucketNodes).Get(boltfile.Key(key)) != nil
		return nil
	})
	return found, err
}

// ConfirmStored checks that n is in the file, as its key is known to be. It fails after a collision, and on damage.
func (w Writer) ConfirmStored(n *Node) error {
	return w.store.File.View(func(tx boltfile.Tx) error {
		stored, err := getNode(tx.Tree(bucketNodes), n.Key)
		switch {
		case err != nil:
			return err
		case w.store.isDamaged(n.Key):
			return boltfile.ErrUnavailable // until the next write has removed it
		case stored != nil && stored.Link != n.Link:
			return errors.New("another chain has this block's key")
		case stored == nil:
			return errNotFound
		}
		return n.checkEdge(tx.Tree(bucketEdges))
	})
}

// PutUses records when chains were last used, by the keys of their ends.
func (w Writer) PutUses(uses map[uint64]time.Time) error {
	return w.file.Update(func(tx boltfile.Tx) (err error) {
		for key, at := range uses {
			if tx.Bucket(bucketNodes).Get(boltfile.Key(key)) != nil {
				err = errors.Join(err, putUse(tx, key, at))
			}
		}
		return err
	})
}

// Compact rewrites the file without its free pages. Keys and payload ids stay as they are.
func (w *Writer) Compact(ctx context.Context) error {
	fresh, err := w.file.Compact(ctx)
	if err == nil {
		w.file = fresh
	}
	return err
}

// Span returns how far the file's pages reach, and how much of that is free, in bytes.
func (w Writer) Span() (all, free int64, err error) { return w.file.Span() }

// SetAside leaves the file to the next Writer's Repair.
func (w Writer) SetAside() error { return w.file.SetAside() }

// Sweep takes the next step of a sweep.
func (w Writer) Sweep(s *boltfile.Sweep) error { return w.file.Step(s) }

// The functions below also run during a survey, so they get their buckets from BucketFor.

func put(tx boltfile.Tx, bucket, key, value []byte) error {
	return tx.BucketFor(bucket, key).Put(key, value)
}

func nextPayload(tx boltfile.Tx) (uint64, error) {
	return tx.BucketFor(bucketPieces, pieceKey(0, 0)).NextSequence() // which rewrites the bucket's top page, and any key leads through that
}

func putNode(tx boltfile.Tx, p Pending) (err error) {
	if p.Data != nil {
		p.Payload, err = nextPayload(tx)
	}
	return errors.Join(
		err,
		putPieces(tx, p.Payload, 0, p.Data),
		tx.BucketFor(bucketStaged, nil).Delete(boltfile.Key(p.Payload)),
		put(tx, bucketNodes, boltfile.Key(p.Key), p.Encode()),
		put(tx, bucketEdges, p.edge(), boltfile.Key(p.Key)),
	)
}

func stage(tx boltfile.Tx, payload uint64, first int, data []byte) error {
	return errors.Join(put(tx, bucketStaged, boltfile.Key(payload), nil), putPieces(tx, payload, first, data))
}

func putPieces(tx boltfile.Tx, payload uint64, first int, data []byte) error {
	for piece := range slices.Chunk(data, PieceBytes) {
		key := pieceKey(payload, first)
		if err := boltfile.PutBlob(tx.BucketFor(bucketPieces, key), key, piece); err != nil {
			return err
		}
		first++
	}
	return nil
}

func putUse(tx boltfile.Tx, key uint64, at time.Time) error {
	return put(tx, bucketUsed, boltfile.Key(key), boltfile.Key(uint64(at.UnixNano())))
}

// putSpace makes the batch's end the namespace's latest chain, in place of any that it extends.
func putSpace(tx boltfile.Tx, b Batch) error {
	ns := b.Chain.Namespace
	key := ns.Root().Key
	spaces := tx.BucketFor(bucketSpaces, boltfile.Key(key))
	old, err := getSpace(spaces, key)
	if err != nil {
		return err
	}
	others := slices.DeleteFunc(old.Heads, func(head uint64) bool { return head == b.Outgrown || slices.Contains(b.Path, head) })
	heads := append([]uint64{b.Path[len(b.Path)-1]}, others[:min(len(others), MaxHeads-1)]...)
	return boltfile.PutJSON(spaces, boltfile.Key(key), space{ns.Fingerprint, ns.Tenant, ns.Salt, ns.Label, b.Chain.BlockTokens, b.At, heads})
}
