package admin

import (
	"context"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"rekindle/cache"
)

// Stored is the body of /stats/stored.
type Stored struct {
	Time   time.Time          `json:"time"`   // when the store was read
	Models []StoredModel      `json:"models"` // most recently used first
	Pins   []cache.PinHolding `json:"pins"`
}

// StoredModel is what one tenant has of one model, over all its salts and settings.
type StoredModel struct {
	Model    string    `json:"model"`
	Tenant   string    `json:"tenant"`
	Tokens   int       `json:"tokens"`
	Bytes    int64     `json:"bytes"`
	LastUsed time.Time `json:"last_used"`
}

// census answers /stats/stored. Listing the store reads the record of every block, so one listing serves all who poll.
type census struct {
	store  *cache.Store
	purges atomic.Int64

	listing *semaphore.Weighted // guards the rest
	last    Stored
	took    time.Duration
	stamp   storeStamp
}

// storeStamp changes whenever what is stored does.
type storeStamp struct {
	usage   map[string]cache.Usage
	written int64
	pins    int
	purges  int64
}

func newCensus(store *cache.Store) *census {
	return &census{store: store, listing: semaphore.NewWeighted(1)}
}

// forget keeps the last listing from being shown again.
func (c *census) forget() { c.purges.Add(1) }

// Stored lists one tenant's KV and pins or, given nil, everyone's. It is cheap enough to poll, and may be 30 s old.
func (a *Admin) Stored(ctx context.Context, tenant *string) (Stored, error) {
	stored, err := a.census.read(ctx)
	if err != nil {
		return stored, err
	}
	if tenant != nil {
		stored.Models = slices.DeleteFunc(slices.Clone(stored.Models), func(m StoredModel) bool { return m.Tenant != *tenant })
		stored.Pins = slices.DeleteFunc(slices.Clone(stored.Pins), func(p cache.PinHolding) bool { return p.Tenant != *tenant })
	}
	return stored, nil
}

func (c *census) read(ctx context.Context) (Stored, error) {
	const (
		restFactor = 100              // so that listing takes about 1% of a core at most
		maxAge     = 30 * time.Second // the times of last use and the states of pins are in no stamp
	)
	if err := c.listing.Acquire(ctx, 1); err != nil {
		return Stored{}, err
	}
	defer c.listing.Release(1)
	now := storeStamp{c.store.Usage(), c.store.Counters().BytesWritten, len(c.store.Pins()), c.purges.Load()}
	unchanged := maps.Equal(now.usage, c.stamp.usage) && now.written == c.stamp.written && now.pins == c.stamp.pins
	if age := time.Since(c.last.Time); now.purges == c.stamp.purges && age < maxAge && (unchanged || age < restFactor*c.took) {
		return c.last, nil
	}
	// A listing that outlasts its caller's patience still serves the next poll.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Minute)
	defer cancel()
	stored, took, err := c.list(ctx)
	if err == nil {
		c.last, c.took, c.stamp = stored, took, now
	}
	return stored, err
}

// list times only the scan. Listing the pins mostly waits for a save to end.
func (c *census) list(ctx context.Context) (stored Stored, took time.Duration, err error) {
	stored = Stored{Models: []StoredModel{}, Pins: []cache.PinHolding{}}
	pins, err := c.store.ListPins(ctx)
	if err != nil {
		return stored, 0, err
	}
	stored.Pins, stored.Time = append(stored.Pins, pins...), time.Now()
	holdings, err := c.store.List(ctx)
	took = time.Since(stored.Time)
	rows := map[[2]string]int{}
	for _, h := range holdings {
		i, seen := rows[[2]string{h.Model, h.Tenant}]
		if !seen {
			i, rows[[2]string{h.Model, h.Tenant}] = len(stored.Models), len(stored.Models)
			stored.Models = append(stored.Models, StoredModel{Model: h.Model, Tenant: h.Tenant, LastUsed: h.LastUsed})
		}
		stored.Models[i].Tokens += h.Tokens
		stored.Models[i].Bytes += h.Bytes
	}
	return stored, took, err
}
