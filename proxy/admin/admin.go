// Package admin operates the store, as plain methods. A proxy's /admin routes call
// them, and so do the commands when no proxy is running. It knows no HTTP.
//
// Invariant: after a purge, no file and no figure has any text that the purged requests sent.
package admin

import (
	"context"
	"math"
	"path/filepath"
	"slices"
	"time"

	"rekindle/cache"
	"rekindle/proxy/internal/nextturn"
	"rekindle/proxy/internal/pool"
	"rekindle/proxy/internal/recompute"
	"rekindle/proxy/internal/responses"
	"rekindle/proxy/metrics"
	"rekindle/proxy/stats"
)

// Admin is safe for concurrent use.
type Admin struct {
	store     *cache.Store
	responses *responses.Store
	census    *census
	running   *Running // nil if no proxy has the store
}

// Running is what a proxy has beside its store.
type Running struct {
	Pool         *pool.Pool
	Recorder     *stats.Recorder
	Exporter     *metrics.Exporter
	NextTurns    *nextturn.Planner
	Recomputing  *recompute.Planner
	Persist      bool
	StartTimeout func() time.Duration
}

// New is for a proxy.
func New(store *cache.Store, kept *responses.Store, running *Running) *Admin {
	return &Admin{store: store, responses: kept, census: newCensus(store), running: running}
}

// Offline is for a store that no proxy has.
func Offline(store *cache.Store) *Admin {
	return New(store, responses.Open(filepath.Join(store.Dir(), responses.Folder), math.MaxInt64, 0), nil)
}

// Listing is one namespace's KV, and the pins in it.
type Listing struct {
	cache.Holding
	Pins []cache.PinHolding `json:"pins,omitempty"`
	// Change says why the backend that has its model cannot use it, as in "KV type f16 → q8_0".
	Change string `json:"change,omitempty"`
}

// List sums up what is stored.
func (a *Admin) List(ctx context.Context) ([]Listing, error) {
	pins, err := a.store.ListPins(ctx)
	if err != nil {
		return nil, err
	}
	holdings, err := a.store.List(ctx)
	listings := make([]Listing, 0, len(holdings))
	for _, h := range holdings {
		listings = append(listings, Listing{Holding: h})
	}
	for _, pin := range pins {
		at := slices.IndexFunc(listings, func(l Listing) bool {
			return l.Fingerprint == pin.Fingerprint && l.Tenant == pin.Tenant && l.Salted == pin.Salted
		})
		if at < 0 { // all of its KV has been lost
			empty := cache.Holding{Model: pin.Model, Fingerprint: pin.Fingerprint, Tenant: pin.Tenant, Salted: pin.Salted, LastUsed: pin.Created}
			at, listings = len(listings), append(listings, Listing{Holding: empty})
		}
		listings[at].Pins = append(listings[at].Pins, pin)
	}
	for i, l := range listings {
		listings[i].Change = a.waiting(l.Fingerprint).After(a.store.WhyUnused(l.Fingerprint))
	}
	return listings, err
}

// waiting is what a running proxy has yet to recompute for a model.
func (a *Admin) waiting(fingerprint string) recompute.Waiting {
	if a.running == nil {
		return recompute.Waiting{}
	}
	a.running.Recomputing.Look()
	return a.running.Recomputing.WaitingFor(fingerprint, nil)
}

// Unpinned is the result of an unpinning.
type Unpinned struct {
	Name string `json:"name"`
}

// Unpin lets a pinned prompt be evicted again.
func (a *Admin) Unpin(ctx context.Context, name string) (Unpinned, error) {
	return Unpinned{name}, a.store.Unpin(ctx, name)
}

// Verify checks every checksum, and removes what fails.
func (a *Admin) Verify(ctx context.Context) (cache.Verdict, error) { return a.store.Verify(ctx) }

// Resize is the result of a purge or a compaction.
type Resize struct {
	BytesBefore int64 `json:"bytes_before"`
	BytesAfter  int64 `json:"bytes_after"`
}

// Compact gives the store's free pages back.
func (a *Admin) Compact(ctx context.Context) (Resize, error) {
	return a.resize(func() error { return a.store.Compact(ctx) })
}

func (a *Admin) resize(do func() error) (Resize, error) {
	before := a.store.Counters().Bytes
	err := do()
	return Resize{before, a.store.Counters().Bytes}, err
}
