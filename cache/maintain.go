package cache

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"

	"rekindle/cache/internal/blocks"
	"rekindle/cache/internal/boltfile"
	"rekindle/cache/internal/budget"
)

// CheckDir fails if dir is missing, or holds other files and no store. Open would begin one there.
func CheckDir(dir string) error {
	if _, err := os.Stat(dir); errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("there is no cache directory %s", dir)
	}
	entries, err := os.ReadDir(dir)
	isOurs := func(e fs.DirEntry) bool { return strings.HasPrefix(e.Name(), "kv.db") || e.Name() == "history.db" }
	if len(entries) > 0 && !slices.ContainsFunc(entries, isOurs) {
		return fmt.Errorf("%s holds no store", dir)
	}
	return err
}

// Usage is one tenant's share of the store: its Bytes, and its Quota or 0.
type Usage = budget.Usage

// Usage returns the shares by tenant, which the caller must not change. It never waits for a commit.
// The map is shared, and must not be changed.
func (s *Store) Usage() map[string]Usage { return s.budget.Usage() }

// SetMaxSize replaces Options.MaxSize; what is too much is evicted in the background. It returns false, and changes
// nothing, for a size that needs the store opened anew: one above the first, or under twice the prefix records' share.
func (s *Store) SetMaxSize(size int64) bool {
	size, records := s.orDefaultSize(size), s.history.File.Limit()
	if size > s.opts.MaxSize || size < max(2*records, MinSize) {
		return false
	}
	s.blocks.File.SetLimit(size - records)
	s.blocks.RequestUpkeep()
	return true
}

// SetQuotas replaces Options.Quotas.
func (s *Store) SetQuotas(quotas map[string]int64) { s.budget.SetQuotas(quotas) }

// SetMaxDailyWrites replaces Options.MaxDailyWrites.
func (s *Store) SetMaxDailyWrites(bytes int64) { s.budget.SetMaxDailyWrites(bytes) }

// Holding is what the store has for one namespace, with all its variants.
type Holding = blocks.Holding

// List sums up each namespace, most recently used first.
func (s *Store) List(ctx context.Context) ([]Holding, error) {
	all := []Holding{} // not nil, which would be null in JSON
	if err := s.budget.Prepare(ctx); err != nil {
		return all, err
	}
	found, err := s.blocks.List(ctx)
	return append(all, found...), err
}

// Verdict is the result of Verify.
type Verdict struct {
	Checked      int   `json:"checked"` // blocks and snapshots
	Bytes        int64 `json:"bytes"`
	Damaged      int   `json:"damaged"`       // now removed, with all that followed them
	DamagedFiles int64 `json:"damaged_files"` // repaired or begun again since the last Verify, or since Open
}

// Verify checks the file's structure and every checksum, and removes what fails.
func (s *Store) Verify(ctx context.Context) (v Verdict, err error) {
	s.blocks.File.Suspect()
	err = s.budget.Prepare(ctx)
	if err == nil {
		v.Checked, v.Bytes, v.Damaged, err = s.blocks.Verify(ctx)
	}
	if err == nil || errors.Is(err, boltfile.ErrUnavailable) {
		err = s.budget.Prepare(ctx) // removes or repairs what has been found
	}
	v.DamagedFiles = s.blocks.File.Replaced.Swap(0) + s.history.File.Replaced.Swap(0)
	return v, err
}

// Purge removes the KV, pins, prefix records and notes of one tenant or, given nil, of
// everyone. No purged byte stays in a free page.
// It also deletes the tenant's packs from the shared tier.
func (s *Store) Purge(ctx context.Context, tenant *string) error {
	defer s.purging()()
	s.origins.PurgeTenant(tenant)
	// The history goes second, so that it is written anew after the budget has changed its notes.
	err := errors.Join(s.budget.Purge(ctx, tenant), s.history.Purge(tenant))
	if err == nil && s.tier != nil {
		err = s.tier.Purge(ctx, tenant)
	}
	return err
}

// Compact rewrites the KV file without its free pages. If the disk has no room for a second copy, it erases them in place.
func (s *Store) Compact(ctx context.Context) error { return s.budget.Compact(ctx) }
