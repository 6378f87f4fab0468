package cache

import (
	"time"

	"rekindle/cache/internal/history"
	"rekindle/internal/meter"
)

// Cut and Serving appear in other packages' released APIs, where apidiff takes a renamed
// type for a break. So these are the declarations, and their new names the aliases.

// Deprecated: use PrefixHash.
type Cut struct {
	Key   uint64
	Bytes int
}

// Deprecated: use PrefixHasher.
type Cutter = PrefixHasher

// Deprecated: use PrefixRecord.
type Serving history.Record[PrefixHash]

// Deprecated: use DropIfBusy.
const Hurried = DropIfBusy

// Deprecated: use NewPrefixHasher.
func NewCutter(seeds ...string) *PrefixHasher { return NewPrefixHasher(seeds...) }

// Deprecated: use EndPart.
func (h *PrefixHasher) Cut() PrefixHash { return h.EndPart() }

// Deprecated: use Hashes.
func (h *PrefixHasher) Cuts() []PrefixHash { return h.Hashes() }

// Deprecated: use SharedHashes.
func SharedCuts(a, b []PrefixHash) int { return SharedHashes(a, b) }

// Deprecated: use AlreadyCounted.
func Counted(err error) bool { return AlreadyCounted(err) }

// Deprecated: use ReserveSave.
func (s *Store) Pend() (done func()) { return s.ReserveSave() }

// Deprecated: the store no longer takes or gives a Meter, a rate in which recent and large samples weigh most.
type Meter meter.Rate

// With returns the meter after one more sample.
func (m Meter) With(amount float64, took time.Duration) Meter {
	return Meter(meter.Rate(m).With(amount, took))
}

// PerSecond is 0 until there is a sample.
func (m Meter) PerSecond() float64 { return meter.Rate(m).PerSecond() }
