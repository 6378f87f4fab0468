package budget

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"rekindle/cache/evict"
	"rekindle/cache/internal/blocks"
	"rekindle/cache/internal/boltfile"
)

// An import stages all its payloads, where no lookup finds them, and then adds all its nodes in one commit. So a failure
// leaves nothing, and the next start removes what a kill has left. It evicts nothing until the whole file is verified.

var errImportLost = errors.New("the store was purged, repaired or made smaller during the import; import again")

// errMustEvict is how a batch that does not fit asks for the rest of the file to be verified.
var errMustEvict = errors.New("the import must evict")

// Import is KV from another store, for one tenant.
type Import struct {
	Tenant string
	// Nodes come parents first, in the order of their payloads. They have all but their payload's id.
	Nodes  []*blocks.Node
	Latest []blocks.Batch // for blocks.Writer.CommitStaged
	Pins   []NewPin
	// Source gives every node's payload, verified.
	Source interface {
		ReadPiece(piece []byte) error
		Finish() error
	}
	// VerifyRest is called before the first eviction, and fails unless all that Source has left is sound. It is nil if that is known.
	VerifyRest func() error
	// Admit, if set, may refuse to let the store grow by so many bytes.
	Admit func(bytes int64) error
	// AfterCommit, if set, lets a test kill the process when the KV is stored and its pins are not.
	AfterCommit func()
}

type importer struct {
	Import
	ctx    context.Context
	budget *Budget

	hold      *pin
	wanted    map[*blocks.Node]bool // those that the store lacked at the start
	indexings int
	// A reservation stands in the index for all that has been staged, under a random key, and is held.
	staged     *reservation
	stagedKey  uint64 // 0 until there is any
	stagedCost int64
}

// Import stores all of in, or none. It returns how many bytes of payload were new.
func (b *Budget) Import(ctx context.Context, in Import) (added int64, err error) {
	im := &importer{Import: in, ctx: ctx, budget: b, wanted: map[*blocks.Node]bool{}}
	im.staged = &reservation{withdrawn: func() bool { return false }} // a purge of other KV leaves it alone
	if err := b.Exclusively(ctx, im.begin); err != nil {
		return 0, err
	}
	defer im.end()
	if err := im.stageAll(); err != nil {
		return 0, err
	}
	err = im.step(func() (err error) {
		added, err = im.commit()
		return err
	})
	return added, err
}

// begin refuses what cannot fit, and holds the nodes that the store has already.
func (im *importer) begin() error {
	b, stored, seen := im.budget, map[uint64]pinnedNode{}, map[uint64]bool{}
	var unpinned, lacking int64
	for _, n := range im.Nodes {
		if seen[n.Key] { // the sender had it under two fingerprints
			continue
		}
		if seen[n.Key] = true; !b.held.has(n.Key) {
			unpinned += n.Cost()
		}
		if b.isIndexed(n.Key) {
			stored[n.Key] = pinnedNode{im.Tenant, n.Cost()}
		} else {
			im.wanted[n], lacking = true, lacking+n.Cost()
		}
	}
	if err := im.refuse(unpinned, lacking); err != nil {
		return err
	}
	im.hold, im.indexings = b.beginHold(stored), b.indexings
	return nil
}

func (im *importer) refuse(unpinned, lacking int64) error {
	b := im.budget
	tooLarge := func(room, taken int64, limit, remedy string) error {
		others := ""
		if taken > 0 {
			others, remedy = fmt.Sprintf(" beside the %s that is pinned", size(taken)), remedy+", or unpin something"
		}
		return Refuse("the import needs %s, and %s has room for %s%s; %s", size(unpinned), limit, size(room-taken), others, remedy)
	}
	quota, file := b.opts.Quotas[im.Tenant], b.store.File
	spent, daily := b.DailyWrites()
	switch {
	case lacking == 0 && len(im.Pins) == 0:
		return nil
	case quota > 0 && b.held.byTenant[im.Tenant]+unpinned > quota:
		return tooLarge(quota, b.held.byTenant[im.Tenant], fmt.Sprintf("the quota of tenant %q", im.Tenant), "raise the quota")
	case b.held.total+unpinned > b.maxCost() && file.Room() < file.Limit():
		return tooLarge(b.maxCost(), b.held.total, "the store's disk", fmt.Sprintf("free some room, or lower cache.min_free from %s", size(b.Disk().MinFree)))
	case b.held.total+unpinned > b.maxCost():
		return tooLarge(b.maxCost(), b.held.total, "the store", "raise cache.max_size")
	case daily > 0 && lacking > 0 && spent+lacking > daily:
		return Refuse("the import writes %s, and %s of the %s of cache.max_daily_writes have been written; raise it, or wait", size(lacking), size(spent), size(daily))
	case im.Admit != nil && lacking > 0:
		return im.Admit(lacking)
	}
	return nil
}

// step runs work as the only writer, unless what has been staged is gone.
func (im *importer) step(work func() error) error {
	b := im.budget
	return b.Exclusively(im.ctx, func() error {
		if err := cmp.Or(im.ctx.Err(), im.check()); err != nil {
			return err
		}
		b.busySince.Store(nil) // it is a commit like any save's, so saves wait for it
		return work()
	})
}

func (im *importer) check() error {
	b := im.budget
	if im.stagedKey != 0 && b.reservations[im.stagedKey] != im.staged || im.indexings != b.indexings || !slices.Contains(b.held.pins, im.hold) {
		return errImportLost
	}
	return nil
}

// stageAll reads each batch while it commits the one before.
func (im *importer) stageAll() (err error) {
	var pieces []blocks.Extent
	var total int64
	for _, n := range im.Nodes {
		pieces, total = append(pieces, n.Pieces("")...), total+n.Size
	}
	var buffers [2][]byte
	var staging sync.WaitGroup
	var stageErr error
	var latest []blocks.Piece
	defer staging.Wait()
	stageLatest := func() { stageErr = im.step(func() error { return im.stage(latest) }) }
	await := func(readErr error) error {
		if staging.Wait(); !errors.Is(stageErr, errMustEvict) {
			return cmp.Or(stageErr, readErr)
		}
		if readErr == nil {
			readErr = im.VerifyRest()
		}
		if readErr != nil {
			return readErr
		}
		im.VerifyRest = nil
		stageLatest()
		return stageErr
	}
	bufferBytes := min(max(im.budget.store.BatchBytes(), blocks.PieceBytes), total)
	for turn := 0; len(pieces) > 0; turn ^= 1 {
		if buffers[turn] == nil {
			buffers[turn] = make([]byte, bufferBytes)
		}
		var batch []blocks.Piece
		batch, pieces, err = im.receive(pieces, buffers[turn])
		if err := await(err); err != nil {
			return err
		}
		if latest = batch; len(batch) > 0 {
			staging.Go(stageLatest)
		}
	}
	err = await(im.Source.Finish())
	im.VerifyRest = nil // nothing is left
	return err
}

// receive reads pieces until those that are wanted fill the buffer.
func (im *importer) receive(pieces []blocks.Extent, buffer []byte) (batch []blocks.Piece, rest []blocks.Extent, err error) {
	const maxPieces = 4096 // however small they are, so that no commit takes long
	for ; len(pieces) > 0 && pieces[0].Size <= int64(len(buffer)) && len(batch) < maxPieces; pieces = pieces[1:] {
		p := blocks.Piece{Extent: pieces[0], Data: buffer[:pieces[0].Size]}
		if err := cmp.Or(im.ctx.Err(), im.Source.ReadPiece(p.Data)); err != nil {
			return nil, nil, err
		}
		if im.wanted[p.Node] {
			batch, buffer = append(batch, p), buffer[p.Size:]
		}
	}
	return batch, pieces, nil
}

// stage makes room for a batch and commits it.
func (im *importer) stage(batch []blocks.Piece) error {
	b := im.budget
	var cost int64
	for _, p := range batch {
		cost += p.Size + boltfile.PageBytes
	}
	if im.VerifyRest != nil && (b.indexFor(im.Tenant).Size()+cost > b.room(im.Tenant) || b.indexedBytes()+cost > b.maxCost()) {
		return errMustEvict
	}
	im.reserve(im.stagedCost + cost)
	err := b.evict(im.Tenant, 0, func(uint64) verdict { return deleteIt })
	if err == nil {
		err = im.write(cost, func(w blocks.Writer) error { return w.StagePieces(batch) })
	}
	if errors.Is(err, errMustEvict) { // the batch comes again
		im.reserve(im.stagedCost - cost)
	}
	if err != nil {
		return err
	}
	for _, p := range batch {
		if p.First == 0 {
			im.staged.payloads = append(im.staged.payloads, p.Node.Payload)
		}
	}
	b.ledger.spend(cost, time.Now())
	return nil
}

// reserve moves the reservation to a larger entry, since those of an index cannot grow.
func (im *importer) reserve(cost int64) {
	b, index, old := im.budget, im.budget.indexFor(im.Tenant), im.stagedKey
	im.stagedKey, im.stagedCost = rand.Uint64()|1, cost
	index.Restore(0, evict.Block{Key: im.stagedKey, Size: cost}, time.Now())
	b.reservations[im.stagedKey], im.hold.nodes[im.stagedKey] = im.staged, pinnedNode{im.Tenant, cost}
	delete(b.reservations, old)
	delete(im.hold.nodes, old)
	b.holdPins()
	index.Remove(old)
}

func (im *importer) write(bytes int64, commit func(blocks.Writer) error) error {
	s := &save{ctx: im.ctx, budget: im.budget, chain: blocks.Chain{Namespace: blocks.Namespace{Tenant: im.Tenant}}}
	err := s.write(bytes, nil, func(w blocks.Writer) error {
		if err := im.check(); err != nil { // eviction has run since
			return err
		}
		err := commit(w)
		if errors.Is(err, blocks.ErrFileFull) && im.VerifyRest != nil {
			return errMustEvict
		}
		return err
	})
	if errors.Is(err, errNoRoom) {
		return Refuse("the store has no room left for the import; run `rekindle cache compact`, or raise cache.max_size")
	}
	return err
}

// commit adds the nodes that the store still lacks, and then the pins.
func (im *importer) commit() (added int64, err error) {
	b, now := im.budget, time.Now()
	var fresh []*blocks.Node
	var spare []uint64 // payloads of nodes that a save has brought meanwhile
	isFresh := map[uint64]bool{}
	for _, n := range im.Nodes {
		switch {
		case isFresh[n.Key]:
		case b.isIndexed(n.Key):
			if err := b.writer.ConfirmStored(n); err != nil {
				return 0, err
			}
			im.hold.nodes[n.Key] = pinnedNode{im.Tenant, n.Cost()}
			if n.Payload != 0 {
				spare = append(spare, n.Payload)
			}
		case im.wanted[n]:
			n.Created, isFresh[n.Key] = now.UnixNano(), true
			fresh, added = append(fresh, n), added+n.Size
		default:
			return 0, errImportLost
		}
	}
	b.holdPins()
	for i := range im.Latest {
		im.Latest[i].At = now
	}
	pins := pendingPins{Pins: im.Pins, Created: now, Ends: endKeys(fresh)}
	if err := b.writePendingPins(pins); err != nil {
		return 0, err
	}
	if err := im.write(0, func(w blocks.Writer) error { return w.CommitStaged(fresh, im.Latest) }); err != nil {
		if errors.Is(err, ErrRefused) {
			b.store.Report("tidy the store", b.removePendingPins())
		} else {
			b.writer = blocks.Writer{} // a commit that reports a failure may have been made, so the indexes are read again
		}
		return 0, err
	}
	im.staged.payloads = spare
	for _, n := range fresh {
		b.indexFor(im.Tenant).Restore(n.Parent, evict.Block{Key: n.Key, Size: n.Cost()}, now)
	}
	for _, chain := range im.Latest {
		end := chain.Path[len(chain.Path)-1]
		if b.indexFor(im.Tenant).Loaded(end, now); b.saved != nil {
			b.saved(end, im.Tenant)
		}
	}
	b.BytesWritten.Add(added)
	im.release()
	b.relocatePins(false)
	if im.AfterCommit != nil {
		im.AfterCommit()
	}
	if err := b.makePins(pins); err != nil {
		return added, fmt.Errorf("the KV is stored, but not pinned: %v", err) // not wrapped: a refusal would mean that nothing has changed
	}
	return added, nil
}

func (im *importer) end() {
	_ = im.budget.lock(context.Background()) // It cannot fail: the context is never cancelled.
	defer im.budget.unlock()
	im.release()
}

// release removes whatever is still staged, and lets the rest be evicted again.
func (im *importer) release() {
	b := im.budget
	b.endHold(im.hold)
	if b.hasIndexes() { // otherwise reading them anew removes it
		b.store.Report("tidy the store", b.cancelReservations(func(r *reservation) bool { return r == im.staged }))
	}
}
