package budget

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/dustin/go-humanize"

	"rekindle/cache/internal/blocks"
)

// ErrRefused is in every error that says why a pin or a purge was not carried out, and that nothing has changed.
var ErrRefused = errors.New("refused")

type refusal string

func (r refusal) Error() string        { return string(r) }
func (r refusal) Is(target error) bool { return target == ErrRefused }

// Refuse returns an error that is ErrRefused.
func Refuse(format string, args ...any) error { return refusal(fmt.Sprintf(format, args...)) }

// PinRecord is what a pin's file holds. It names tokens and not blocks, so what is lost is held again once it is saved again.
type PinRecord struct {
	Name    string        `json:"name"`
	Created time.Time     `json:"created"`
	Chains  []PinnedChain `json:"chains"`
	Needs   int64         `json:"needs"` // bytes, when it is whole
}

// PinnedChain is a chain, and what was stored along it when it was pinned.
type PinnedChain struct {
	blocks.Chain
	Rows      int   `json:"rows"`      // how many of the tokens had blocks
	Snapshots []int `json:"snapshots"` // their positions, in order
	// OwnEnd is the key of its last block, if that goes on only with the reply to the pinned request. Any other longer block is another prompt's.
	OwnEnd uint64 `json:"own_end,omitempty"`
}

// PinStatus is a pin as the last writer left it.
type PinStatus struct {
	PinRecord
	Bytes int64 // of what the store has of it
	Whole bool  // the store has all of it
	Held  bool  // it fits
}

// Pins returns the oldest first, and the caller must not change them. It never waits for a commit.
func (b *Budget) Pins() []PinStatus { return *b.pinStatus.Load() }

// Pin holds what is stored along the chains, in place of any pin of that name.
func (b *Budget) Pin(ctx context.Context, name string, chains []blocks.Chain) error {
	return b.Exclusively(ctx, func() error { return b.putPin(PinRecord{Name: name, Created: time.Now()}, chains) })
}

// putPin adds what is stored along the chains to a record, and holds that. It runs under the write lock.
func (b *Budget) putPin(record PinRecord, chains []blocks.Chain) error {
	p := &pin{PinRecord: record}
	var lacking int64
	var incomplete error
	for _, c := range chains {
		stored, more, err := b.survey(c)
		p.Chains, lacking = append(p.Chains, stored), lacking+more
		if err != nil {
			incomplete = err
		}
	}
	return b.holdPin(p, lacking, incomplete)
}

// holdPin refuses a pin that would not fit with the bytes that it lacks, and then one that is incomplete.
func (b *Budget) holdPin(p *pin, lacking int64, incomplete error) error {
	b.locate(p)
	p.Needs = p.bytes()
	others := slices.DeleteFunc(slices.Clone(b.pins), func(other *pin) bool { return other.Name == p.Name })
	if err := b.admit(others).refuse(p, lacking); err != nil {
		return err
	}
	if incomplete != nil {
		return incomplete
	}
	if err := b.writePin(p.PinRecord); err != nil {
		return err
	}
	b.pins = append(others, p)
	slices.SortStableFunc(b.pins, func(x, y *pin) int { return x.Created.Compare(y.Created) })
	b.holdPins()
	return nil
}

// CheckStored fails as Pin does for a chain of which a part is not stored.
func (b *Budget) CheckStored(ctx context.Context, chains []blocks.Chain) error {
	return b.Exclusively(ctx, func() error {
		for _, c := range chains {
			if _, _, err := b.survey(c); err != nil {
				return err
			}
		}
		return nil
	})
}

// survey finds what is stored along c. If that is not all, it fails, and estimates the cost of the rest.
func (b *Budget) survey(c blocks.Chain) (stored PinnedChain, lacking int64, err error) {
	rows := b.store.Match(c)
	stored = PinnedChain{Chain: c, Rows: rows.Tokens(), OwnEnd: b.ownEnd(c, rows)}
	for _, in := range c.WithTurns() {
		found, _ := b.store.Snapshots(in)
		for _, snapshot := range found {
			stored.Snapshots = append(stored.Snapshots, snapshot.Tokens)
		}
	}
	slices.Sort(stored.Snapshots)
	stored.Snapshots = slices.Compact(stored.Snapshots)
	reach := stored.Rows
	if len(stored.Snapshots) > 0 {
		reach = max(reach, slices.Max(stored.Snapshots))
	}
	stored.Tokens = slices.Clone(c.Tokens[:reach])

	blockCost := b.blockCosts[modelOf(c)] // 0 for a model that has only snapshots
	if len(rows) > 0 {
		blockCost = rows[0].Node().Cost()
	}
	// An engine may keep only whole blocks, and none for the prompt's last token.
	if short := len(c.Tokens) - stored.Rows; reach == 0 || blockCost > 0 && short > c.BlockTokens {
		lacking = blockCost * int64((short+c.BlockTokens-1)/c.BlockTokens)
		return stored, lacking, Refuse("the store has only %d of the prompt's %d tokens; %s", stored.Rows, len(c.Tokens), b.adviceOnMissing())
	}
	for _, offer := range b.offers {
		if offer.position > 0 && !slices.ContainsFunc(stored.Snapshots, func(at int) bool { return at >= offer.position }) && offer.liesOn(c) {
			lacking = offer.cost
			err = Refuse("the store lacks the model's state after token %d; %s", offer.position, b.adviceOnMissing())
		}
	}
	return stored, lacking, err
}

func (b *Budget) ownEnd(c blocks.Chain, rows blocks.Match) (key uint64) {
	if b.opts.Asked == nil || len(rows) == 0 || rows.Tokens() < len(c.Tokens) {
		return 0
	}
	if last := rows[len(rows)-1]; last.Used < last.Tokens && b.opts.Asked(slices.Concat(c.Tokens, last.Node().Tokens[last.Used:])) {
		return last.Node().Key
	}
	return 0
}

func (b *Budget) adviceOnMissing() string {
	if spent, limit := b.DailyWrites(); limit > 0 && b.SavesPassedOver.Load() > 0 {
		return fmt.Sprintf("%s of the %s of cache.max_daily_writes have been written; raise it, or wait", size(spent), size(limit))
	}
	return "check that cache.max_size, the disk and any quota leave room for it, and that the engine saves (`rekindle doctor`)"
}

// offer is a snapshot that a save has brought, whether or not there was room. Without it, a pin could not
// tell a model that needs no snapshot from one whose snapshot did not fit.
type offer struct {
	namespace blocks.Namespace
	position  int
	key       uint64
	cost      int64
}

const maxOffers = 64

func (b *Budget) noteOffer(c blocks.Chain, n *blocks.Node) {
	b.offers = append(b.offers[max(len(b.offers)-maxOffers+1, 0):], offer{c.Namespace, len(c.Tokens), n.Key, n.Cost()})
}

func (o offer) liesOn(c blocks.Chain) bool {
	return o.position <= len(c.Tokens) && slices.ContainsFunc(c.WithTurns(), func(in blocks.Chain) bool {
		return in.Namespace.Root() == o.namespace.Root() && in.First(o.position).SnapshotKey() == o.key
	})
}

// Unpin lets what a pin held be evicted again.
func (b *Budget) Unpin(ctx context.Context, name string) error {
	return b.Exclusively(ctx, func() error {
		at := slices.IndexFunc(b.pins, func(p *pin) bool { return p.Name == name })
		if at < 0 {
			return Refuse("there is no pin named %q; `rekindle cache ls` lists the pins", name)
		}
		if err := b.removePinFile(name); err != nil {
			return err
		}
		b.pins = slices.Delete(b.pins, at, at+1)
		b.holdPins()
		return nil
	})
}

// unpinNamespaces takes their chains out of every pin. A pin that is left with none goes.
func (b *Budget) unpinNamespaces(which func(blocks.Namespace) bool) error {
	defer func() {
		b.pins = slices.DeleteFunc(b.pins, func(p *pin) bool { return len(p.Chains) == 0 })
		b.holdPins()
	}()
	for _, p := range b.pins {
		rest := p.PinRecord
		rest.Chains = slices.DeleteFunc(slices.Clone(p.Chains), func(c PinnedChain) bool { return which(c.Namespace) })
		if len(rest.Chains) < len(p.Chains) {
			left := &pin{PinRecord: rest}
			b.locate(left)
			rest.Needs = left.bytes()
		}
		var err error
		if len(rest.Chains) == 0 {
			err = b.removePinFile(p.Name)
		} else if len(rest.Chains) < len(p.Chains) {
			err = b.writePin(rest)
		}
		if err != nil {
			return err
		}
		p.PinRecord = rest
		b.locate(p)
	}
	return nil
}

func size(bytes int64) string { return humanize.IBytes(uint64(max(bytes, 0))) }
