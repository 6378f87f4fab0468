package blocks

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"maps"
	"os"
	"slices"
	"time"

	"rekindle/cache/internal/boltfile"
	"rekindle/internal/portable"
)

// A damaged file is set aside, and a new one begun. What still verifies is then copied
// over, the latest chains first, and lookups find each as it arrives. A kill meanwhile
// loses nothing: the next start finds the damaged file, and goes on.

// A repair that meets an error is tried again, since the error may pass. The damaged file takes room, so not for ever.
const (
	repairAttempts = 3
	repairPause    = 30 * time.Second
)

type repairState struct {
	failures int
	retryAt  time.Time
}

// RepairDue reports whether the writer should call Repair. Only the writer may ask.
func (s *Store) RepairDue() bool {
	return s.File.HasDamagedFile() && !time.Now().Before(s.repair.retryAt)
}

// AwaitRepair waits until no damaged file is left, or the time is up.
func (s *Store) AwaitRepair(limit time.Duration) {
	for deadline := time.Now().Add(limit); s.File.HasDamagedFile() && time.Now().Before(deadline); {
		time.Sleep(2 * time.Millisecond)
	}
}

// Repair copies from the damaged file until the nodes cost maxCost, and then deletes it.
// The nodes with these keys come first. With consume, the damaged file gives up the room of each
// payload that has been copied, for a disk that cannot hold both. It fails only if ctx ends.
func (w Writer) Repair(ctx context.Context, maxCost int64, first []uint64, consume bool) error {
	s := w.store
	s.ForgetDamaged(s.Damaged()) // the fault may have been in the way to the payload, and all that is copied is verified
	r := &repair{to: w, room: maxCost, nodes: map[uint64][]*Node{}, spaces: map[uint64]space{}, used: map[uint64]int64{}, copied: map[uint64]bool{}}
	if r.maxBatch = s.BatchBytes(); consume {
		r.maxBatch /= 4 // a batch is on the disk twice for a moment
	}
	err := r.run(ctx, first, consume)
	if ctx.Err() != nil {
		return ctx.Err()
	}
	if !errors.Is(err, ErrFileFull) {
		s.Report("repair kv.db", err)
	}
	// On a full disk it is the damaged file that takes the room, so waiting would not help.
	finished := err == nil || errors.Is(err, ErrFileFull) || portable.IsDiskFull(err)
	s.repair = repairState{s.repair.failures + 1, time.Now().Add(repairPause)}
	if !finished && s.repair.failures < repairAttempts {
		return nil
	}
	s.log.Info("repaired kv.db", "bytes_kept", maxCost-r.room)
	err = s.File.RemoveDamagedFile()
	if err == nil {
		s.repair = repairState{}
	}
	s.Report("repair kv.db", err)
	return nil
}

type repair struct {
	// What the damaged file still has.
	scan   *boltfile.Scan
	nodes  map[uint64][]*Node // every copy that was found
	spaces map[uint64]space
	used   map[uint64]int64

	to          Writer
	room        int64
	maxBatch    int64
	copied      map[uint64]bool // by key; false if it was tried and cannot be
	lastPayload uint64
	batch       []func(boltfile.Tx) error
	batchBytes  int64
	batchPieces []Extent                 // of the nodes that the batch completes
	users       map[boltfile.BlobSum]int // counts the pieces that are yet to be copied from each blob; nil unless blobs are consumed
}

func (r *repair) run(ctx context.Context, first []uint64, consume bool) error {
	flag := os.O_RDONLY
	if consume {
		flag = os.O_RDWR
	}
	file, err := portable.OpenFile(r.to.store.File.Path+boltfile.DamagedSuffix, flag, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	r.scan, err = boltfile.ScanFile(ctx, file, r.takeRecord)
	if err != nil {
		return err
	}
	// An earlier attempt may have copied a part.
	err = r.to.store.File.View(func(tx boltfile.Tx) error {
		r.lastPayload = tx.Bucket(bucketPieces).Sequence()
		return EachNode(tx, func(n *Node) error {
			r.copied[n.Key], r.room = true, r.room-n.Cost()
			return nil
		})
	})
	if err != nil {
		return err
	}
	if consume {
		r.countUsers()
	}
	keys := slices.Concat(first, r.latestFirst())
	for i := 0; i < len(keys) && err == nil; i++ {
		_, err = r.copyChain(ctx, keys[i])
	}
	return cmp.Or(r.flush(), err, r.scan.Unreadable)
}

func (r *repair) countUsers() {
	r.users = map[boltfile.BlobSum]int{}
	for key := range r.nodes {
		if n := r.wholeCopy(key); n != nil && !r.copied[key] {
			for _, piece := range n.Pieces("") {
				r.users[sumOf(piece)]++
			}
		}
	}
}

// takeRecord tells the records apart by their content, since a scan does not know their buckets.
func (r *repair) takeRecord(key, value []byte) bool {
	if len(key) != 8 {
		return false
	}
	id, sp, n := binary.BigEndian.Uint64(key), space{}, &Node{}
	switch {
	case len(value) == 8:
		r.used[id] = max(r.used[id], int64(binary.BigEndian.Uint64(value)))
	case bytes.HasPrefix(value, []byte("{")) && boltfile.UnsealJSON(value, &sp) == nil && sp.namespace().Root().Key == id:
		if !sp.Used.Before(r.spaces[id].Used) {
			r.spaces[id] = sp
		}
	case n.Decode(value) == nil:
		r.nodes[n.Key] = append(r.nodes[n.Key], n)
	default:
		return false
	}
	return true
}

// latestFirst leaves out path nodes, which are copied only on the way to a snapshot.
func (r *repair) latestFirst() []uint64 {
	lastUse := map[uint64]int64{}
	for key, copies := range r.nodes {
		for _, n := range copies {
			if n.Kind != KindPath {
				lastUse[key] = max(lastUse[key], n.Created, r.used[key])
			}
		}
	}
	return slices.SortedFunc(maps.Keys(lastUse), func(a, b uint64) int { return cmp.Compare(lastUse[b], lastUse[a]) })
}

func sumOf(piece Extent) boltfile.BlobSum {
	return boltfile.BlobSum{XXHash: piece.Node.Sums[piece.First], Size: piece.Size}
}

// wholeCopy returns the newest copy of a node of which every piece was found, or nil.
func (r *repair) wholeCopy(key uint64) (found *Node) {
	for _, n := range r.nodes[key] {
		lacking := slices.ContainsFunc(n.Pieces(""), func(e Extent) bool { return !r.scan.Has(sumOf(e)) })
		if !lacking && (found == nil || n.Created > found.Created) {
			found = n
		}
	}
	return found
}

// copyChain copies a node after all that it follows, and reports whether it could.
func (r *repair) copyChain(ctx context.Context, key uint64) (ok bool, err error) {
	if ok, tried := r.copied[key]; tried {
		return ok, nil
	}
	r.copied[key] = false
	n := r.wholeCopy(key)
	if n == nil {
		return false, nil
	}
	sp, ok := r.spaces[n.Space]
	if ok && n.Parent != n.Space {
		ok, err = r.copyChain(ctx, n.Parent)
	}
	if !ok || err != nil {
		return false, err
	}
	if n.Cost() > r.room {
		return false, ErrFileFull
	}
	r.copied[key], r.room = true, r.room-n.Cost()
	return true, r.copyNode(ctx, *n, sp)
}

func (r *repair) copyNode(ctx context.Context, n Node, sp space) error {
	r.lastPayload++
	n.Payload = r.lastPayload
	for _, piece := range n.Pieces("") {
		data, err := r.scan.Read(sumOf(piece))
		if err != nil {
			return err
		}
		if err := r.add(ctx, piece.Size, func(tx boltfile.Tx) error { return stage(tx, n.Payload, piece.First, data) }); err != nil {
			return err
		}
	}
	r.batchPieces = append(r.batchPieces, n.Pieces("")...)
	return r.add(ctx, n.Cost()-n.Size, func(tx boltfile.Tx) (err error) {
		if n.Parent == n.Space && tx.Bucket(bucketSpaces).Get(boltfile.Key(n.Space)) == nil {
			err = boltfile.PutJSON(tx.Bucket(bucketSpaces), boltfile.Key(n.Space), sp)
		}
		if at := r.used[n.Key]; at > 0 {
			err = errors.Join(err, putUse(tx, n.Key, time.Unix(0, at)))
		}
		return errors.Join(err, putNode(tx, Pending{Node: &n}))
	})
}

func (r *repair) add(ctx context.Context, size int64, put func(boltfile.Tx) error) error {
	r.batch, r.batchBytes = append(r.batch, put), r.batchBytes+size
	if r.batchBytes < r.maxBatch {
		return nil
	}
	return cmp.Or(r.flush(), ctx.Err())
}

func (r *repair) flush() error {
	batch, size, pieces := r.batch, r.batchBytes, r.batchPieces
	r.batch, r.batchBytes, r.batchPieces = nil, 0, nil
	err := r.to.grow(int(size), func(tx boltfile.Tx) error {
		for _, put := range batch {
			if err := put(tx); err != nil {
				return err
			}
		}
		return tx.Bucket(bucketPieces).SetSequence(r.lastPayload)
	})
	for i := 0; i < len(pieces) && err == nil && r.users != nil; i++ {
		sum := sumOf(pieces[i])
		if r.users[sum]--; r.users[sum] == 0 {
			r.scan.Release(sum)
		}
	}
	return err
}
