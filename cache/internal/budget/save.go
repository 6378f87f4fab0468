package budget

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"rekindle/cache/evict"
	"rekindle/cache/internal/blocks"
)

const maxWaitForSameBlocks = 500 * time.Millisecond

// errNoRoom ends a save early: eviction would take the rest of its chain first, or has already taken its start.
var errNoRoom = errors.New("no room")

var (
	errTooLarge   = fmt.Errorf("%w, even if all else were evicted", errNoRoom)
	errPassedOver = errors.New("the day's writes are kept for likelier KV")
	errWithdrawn  = errors.New("the save's request has been purged")
)

// Terms are what a caller says of one save. Any of the functions may be nil.
type Terms struct {
	// DropIfBusy has it dropped, not delayed, by long upkeep.
	DropIfBusy bool
	// Request names the request that the save belongs to, if that is known.
	Request string
	// Withdrawn is asked before each commit, and ends the save if it returns true.
	Withdrawn func() bool
	// Likely returns how many leading tokens are likely to be needed again, and whether a user has asked for them all.
	Likely func() (tokens int, asked bool)
	// Ended is told the keys of the nodes that the save added, and why the disk lacks some of the chain, or "".
	Ended func(added []uint64, refused Limit)
}

// save commits one chain in bounded batches, parents first. It holds the write lock, except within whileUnlocked.
type save struct {
	ctx       context.Context
	budget    *Budget
	chain     blocks.Chain
	terms     Terms
	prospects *prospects // nil until the day's writes need it
	locked    bool
	space     uint64
	now       time.Time

	path     []uint64 // the chain's keys that are on disk
	added    []uint64 // those of them that this save has written
	recorded int      // how much of path has had its use committed
	batch    []blocks.Pending
	cost     int64  // of path and batch, without what is pinned
	outgrown uint64 // a short block that the batch's first block extends, or 0
}

// Save commits the blocks of c that the store lacks, asking payload for each in order.
func (b *Budget) Save(ctx context.Context, c blocks.Chain, payload func(index int) ([]byte, error), terms Terms) error {
	return b.save(ctx, c, terms, b.store.Match, func(s *save) error {
		have := b.store.Match(c)
		// A longer last block will do, except for a prompt that may be pinned: an export leaves out what is another prompt's.
		whole := have.Tokens() == len(c.Tokens) && !s.isAsked()
		var missing []*blocks.Node
		var keys []uint64 // of missing
		for i, st := range c.Steps(blocks.KindBlock) {
			last := (i+1)*c.BlockTokens >= len(c.Tokens)
			if i < len(have) && (have[i].Node().Link == st.Self || whole && last) {
				s.keep(have[i].Node())
				continue
			}
			if i < len(have) && have[i].Used == have[i].Tokens {
				s.outgrown = have[i].Node().Key
			}
			missing, keys = append(missing, s.newNode(blocks.KindBlock, st)), append(keys, st.Self.Key)
		}
		s.announce(len(c.Tokens)%c.BlockTokens != 0, keys...)
		missing, err := s.skipArriving(missing)
		if err != nil {
			return err
		}
		return s.saveMissing(missing, payload)
	})
}

// skipArriving waits briefly for blocks that another save is receiving, and returns those that are still
// missing. Parallel requests often share a prefix, and this spares their engine copying it out for each.
func (s *save) skipArriving(missing []*blocks.Node) ([]*blocks.Node, error) {
	wait, cancel := context.WithTimeout(s.ctx, maxWaitForSameBlocks)
	defer cancel()
	for len(missing) > 0 && wait.Err() == nil {
		arrived, ok := s.budget.receiving.Load(missing[0].Key)
		if !ok {
			break
		}
		err := s.whileUnlocked(func() {
			select {
			case <-arrived.(chan struct{}):
			case <-wait.Done():
			}
		})
		for ; err == nil && len(missing) > 0 && s.budget.isIndexed(missing[0].Key); missing = missing[1:] {
			err = s.add(blocks.Pending{Node: missing[0]})
		}
		if err != nil {
			return nil, err
		}
	}
	return missing, nil
}

// saveMissing receives each batch while it commits the one before, so that the disk need not wait for the source.
func (s *save) saveMissing(missing []*blocks.Node, payload func(int) ([]byte, error)) error {
	var await func() ([]blocks.Pending, error)
	for len(missing) > 0 {
		if await == nil {
			await = s.askForBatch(missing, nil, payload)
		}
		if await == nil {
			return errPassedOver // before the engine has copied anything for it
		}
		received, err := await()
		missing, await = missing[len(received):], nil
		if err == nil && len(missing) > 0 {
			await = s.askForBatch(missing, received, payload)
		}
		if len(received) > 0 { // even if the source then failed, these are good
			err = cmp.Or(err, s.commit(received...))
		}
		if err != nil {
			if await != nil {
				_, _ = await() // the source is its caller's again once the save has returned
			}
			return err
		}
	}
	return nil
}

// askForBatch begins to receive the first of the missing blocks, which follow the path and then the uncommitted ones.
// It returns nil if they are unlikely to be stored. Otherwise await must be called; it gives only blocks that may be committed.
func (s *save) askForBatch(missing []*blocks.Node, uncommitted []blocks.Pending, payload func(int) ([]byte, error)) (await func() ([]blocks.Pending, error)) {
	b, first := s.budget, len(s.path)+len(uncommitted)
	room, allowance := s.room(), s.allowance(s.endOf(first))
	room, allowance = room-batchCost(uncommitted), allowance-batchCost(uncommitted)
	if allowance <= 0 || allowance < b.blockCosts[modelOf(s.chain)] || len(uncommitted) > 0 && room < 0 {
		return nil
	}
	var received []blocks.Pending
	var sourceErr error
	var receiver sync.WaitGroup
	arrived, batchBytes := make(chan struct{}), b.store.BatchBytes()
	b.receiving.Store(missing[0].Key, arrived)
	receiver.Go(func() { received, sourceErr = receive(missing, first, payload, batchBytes, min(room, allowance)) })
	return func() ([]blocks.Pending, error) {
		err := s.whileUnlocked(receiver.Wait)
		b.receiving.CompareAndDelete(missing[0].Key, arrived)
		close(arrived)
		if err != nil {
			return nil, cmp.Or(sourceErr, err)
		}
		return received, sourceErr
	}
}

// receive asks for payloads until they fill a batch, or there is clearly no room for more.
func receive(nodes []*blocks.Node, first int, payload func(int) ([]byte, error), batchBytes, room int64) (received []blocks.Pending, err error) {
	for i := 0; i < len(nodes) && batchBytes > 0 && (i == 0 || room >= 0); i++ {
		data, err := payload(first + i)
		if err != nil {
			return received, err
		}
		if len(data) > blocks.MaxBlockBytes {
			return received, fmt.Errorf("a block of %d bytes is over the limit of %d", len(data), blocks.MaxBlockBytes)
		}
		n := nodes[i]
		n.Size = int64(len(data))
		n.AddSums(data)
		received, batchBytes, room = append(received, blocks.Pending{Node: n, Data: data}), batchBytes-n.Size, room-n.Cost()
	}
	return received, nil
}

// save runs fill under the write lock. match tells whether a save that is dropped at once had anything to store.
func (b *Budget) save(ctx context.Context, c blocks.Chain, terms Terms, match func(blocks.Chain) blocks.Match, fill func(*save) error) error {
	if len(c.Tokens) == 0 {
		return nil
	}
	s := &save{ctx: ctx, budget: b, chain: c, terms: terms, space: c.Namespace.Root().Key}
	defer s.unlock()
	err := s.lock()
	if errors.Is(err, errBusy) && match(c).Tokens() == len(c.Tokens) {
		return nil
	}
	if err == nil {
		s.now = time.Now()
		err = fill(s)
	}
	if err == nil {
		err = s.commit() // marks the chain as used, if no batch has
	}
	if s.locked && s.recorded > 0 {
		delete(b.unsavedUses, s.path[s.recorded-1])
		b.mendPins(c.Namespace)
	}
	if b.saved != nil && len(s.path) > 0 {
		b.saved(s.path[len(s.path)-1], c.Namespace.Tenant)
	}
	refused := s.noteOutcome(err)
	if terms.Ended != nil {
		terms.Ended(s.added, refused)
	}
	switch {
	case errors.Is(err, errNoRoom), errors.Is(err, errBusy):
		b.SavesDropped.Add(1)
	case errors.Is(err, errPassedOver):
		b.SavesPassedOver.Add(1)
		b.TokensPassedOver.Add(int64(max(len(c.Tokens)-match(c).Tokens(), 0)))
	case !errors.Is(err, errWithdrawn):
		return err
	}
	return nil
}

func (s *save) lock() error {
	err := s.budget.lockForSave(s.ctx, s.terms.DropIfBusy)
	s.locked = err == nil
	if s.locked && s.terms.Withdrawn != nil && s.terms.Withdrawn() {
		return errWithdrawn
	}
	return err
}

func (s *save) unlock() {
	if s.locked {
		s.locked = false
		s.budget.unlock()
	}
}

// whileUnlocked lets other writers work while wait runs. It fails if they remove what the save builds on.
func (s *save) whileUnlocked(wait func()) error {
	s.unlock()
	wait()
	if err := s.lock(); err != nil {
		return err
	}
	// Children go before their parents, so if the last node is there, all are. Nothing goes while the indexes are provisional.
	if len(s.path) > 0 && !s.budget.indexing && !s.index().Has(s.path[len(s.path)-1]) {
		return errNoRoom
	}
	s.now = time.Now()
	return nil
}

func (s *save) index() *evict.Index { return s.budget.indexFor(s.chain.Namespace.Tenant) }

func (s *save) newNode(k blocks.Kind, st blocks.Step) *blocks.Node {
	return &blocks.Node{Link: st.Self, Kind: k, Parent: st.Parent.Key, Space: s.space, Created: s.now.UnixNano(), Tokens: st.Tokens}
}

// keep continues the chain through a node that is on disk.
func (s *save) keep(n *blocks.Node) {
	s.path = append(s.path, n.Key)
	if !s.budget.held.has(n.Key) {
		s.cost += n.Cost()
	}
}

// room is what the chain could still grow by, if all else were evicted that may be.
func (s *save) room() int64 {
	b, tenant := s.budget, s.chain.Namespace.Tenant
	return min(b.room(tenant)-b.held.byTenant[tenant], b.maxCost()-b.held.total) - s.cost
}

// commit stores as many of the nodes as there is room for.
func (s *save) commit(nodes ...blocks.Pending) error {
	var refused error
	for i := 0; i < len(nodes) && refused == nil; i++ {
		refused = s.add(nodes[i])
	}
	wanted := len(s.batch)
	err := s.makeRoom()
	if len(s.batch) < wanted {
		refused = errNoRoom
	}
	if err == nil {
		err = s.commitBatch()
	}
	for _, p := range slices.Backward(s.batch) { // any that are left were not committed
		s.index().Remove(p.Key)
	}
	s.batch = nil
	return cmp.Or(err, refused)
}

// add refuses a node that cannot be stored, before anything is evicted for it.
func (s *save) add(p blocks.Pending) error {
	b := s.budget
	stored := b.isIndexed(p.Key)
	if !stored && b.indexing {
		var err error
		if stored, err = b.writer.Has(p.Key); err != nil {
			return err
		}
	}
	if stored { // by another save, meanwhile
		if err := b.writer.ConfirmStored(p.Node); err != nil {
			return err
		}
		s.keep(p.Node)
		s.outgrown = 0
		return nil
	}
	if p.Kind == blocks.KindBlock && len(p.Tokens) == s.chain.BlockTokens {
		b.blockCosts[modelOf(s.chain)] = p.Cost()
	}
	if p.Cost() > s.room() {
		return errTooLarge
	}
	// A snapshot has been allowed and counted before it was streamed.
	if p.Kind == blocks.KindBlock && batchCost(s.batch)+p.Cost() > s.allowance(s.endOf(len(s.path)+len(s.batch))) {
		return errPassedOver
	}
	s.batch, s.cost = append(s.batch, p), s.cost+p.Cost()
	return nil
}

// modelOf names all that decides the size of a chain's blocks.
func modelOf(c blocks.Chain) string {
	_, variant := c.Namespace.SplitVariant()
	return c.Namespace.Fingerprint + blocks.VariantMark + variant
}

func batchCost(batch []blocks.Pending) (total int64) {
	for _, p := range batch {
		if p.Kind == blocks.KindBlock {
			total += p.Cost()
		}
	}
	return total
}

// makeRoom enters the batch in the index and evicts to fit it. The batch loses its end if that is what the policy would evict.
func (s *save) makeRoom() error {
	if len(s.batch) == 0 {
		return nil
	}
	for _, p := range s.batch {
		s.budget.addToIndex(s.chain.Namespace.Tenant, p.Parent, evict.Block{Key: p.Key, Size: p.Cost()}, s.now)
	}
	if s.budget.indexing {
		return nil // the file's limit still holds, and the first upkeep evicts what is too much
	}
	return s.budget.evict(s.chain.Namespace.Tenant, 0, func(victim uint64) verdict {
		last := len(s.batch) - 1
		if last < 0 {
			return stopEvicting
		}
		if victim == s.batch[last].Key {
			s.batch = s.batch[:last]
			return unindexIt
		}
		return deleteIt
	})
}

func (s *save) commitBatch() error {
	if s.budget.held.has(s.outgrown) || s.budget.indexing {
		s.outgrown = 0 // a pin ends with it, or may
	}
	batch := blocks.Batch{Chain: s.chain, Path: s.path, Nodes: s.batch, At: s.now}
	var written, held int64
	for _, p := range s.batch {
		batch.Path, batch.Outgrown = append(batch.Path, p.Key), s.outgrown
		written, held = written+p.Size, held+int64(len(p.Data))
	}
	if len(batch.Path) == s.recorded {
		return nil
	}
	if err := s.write(held, batch.Path, func(w blocks.Writer) error { return w.Commit(batch) }); err != nil {
		return err
	}
	if batch.Outgrown != 0 {
		s.index().Remove(batch.Outgrown)
	}
	s.budget.BytesWritten.Add(written)
	s.budget.ledger.spend(batchCost(s.batch), s.now)
	s.added = append(s.added, batch.Path[len(s.path):]...)
	s.path, s.recorded, s.batch, s.outgrown = batch.Path, len(batch.Path), nil, 0
	return nil
}

// write evicts more and tries again when the free pages are too scattered to hold the data. It evicts none of spared.
func (s *save) write(bytes int64, spared []uint64, commit func(blocks.Writer) error) error {
	b := s.budget
	for extra := max(bytes, 64<<10); ; extra *= 2 {
		if err := s.ctx.Err(); err != nil {
			return err
		}
		err := commit(b.writer)
		if !errors.Is(err, blocks.ErrFileFull) {
			return err
		}
		if b.indexing {
			if err := b.unlessSlow(s.ctx, s.terms.DropIfBusy, b.finishIndexing); err != nil {
				return err
			}
		}
		before := b.indexedBytes()
		err = b.evict(s.chain.Namespace.Tenant, extra, func(victim uint64) verdict {
			if slices.Contains(spared, victim) {
				return stopEvicting
			}
			return deleteIt
		})
		if err != nil {
			return err
		}
		if b.indexedBytes() == before {
			return errNoRoom
		}
	}
}
