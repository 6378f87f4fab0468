package budget

import (
	"context"
	"slices"

	"rekindle/cache/internal/blocks"
)

// ReleaseChains lets some of a pin's chains be evicted, until it is called with nil or the store is opened again. The pin keeps their tokens.
func (b *Budget) ReleaseChains(ctx context.Context, name string, which func(blocks.Chain) bool) error {
	return b.changePin(ctx, name, func(p *pin) error {
		p.released = which
		b.locate(p)
		b.holdPins()
		return nil
	})
}

// ReplaceChains puts what is stored along these chains in the place of some of a pin's. It is refused as Pin is.
// It does nothing if the pin has none of those any more.
func (b *Budget) ReplaceChains(ctx context.Context, name string, which func(blocks.Chain) bool, chains []blocks.Chain) error {
	return b.changePin(ctx, name, func(p *pin) error {
		record := p.PinRecord
		record.Chains = slices.DeleteFunc(slices.Clone(p.Chains), func(c PinnedChain) bool { return which(c.Chain) })
		if len(record.Chains) == len(p.Chains) {
			return nil
		}
		return b.putPin(record, chains)
	})
}

func (b *Budget) changePin(ctx context.Context, name string, change func(*pin) error) error {
	return b.Exclusively(ctx, func() error {
		if at := slices.IndexFunc(b.pins, func(p *pin) bool { return p.Name == name }); at >= 0 {
			return change(b.pins[at])
		}
		return nil
	})
}
