// Package cache keeps KV tensors and prompt-prefix records in bbolt, and can
// share them with other stores through a bucket. It knows no HTTP and no engine.
//
// It names the public types, and wires together the packages under
// internal/, each of which imports only those above it here:
//
//	boltfile  one bbolt file that survives damage and a full disk
//	history   prefix records and small notes
//	blocks    the token tree and its payloads
//	identity  which models can use each other's KV
//	origin    which conversation and which model KV belongs to
//	archive   the file of an export
//	budget    what is admitted and what is evicted; every write to the tree
//	tier      packs in a bucket
//
// Invariants:
//
//  1. A hit is confirmed by its tokens, and every payload is verified before a caller sees it.
//  2. Any failure is a miss, counted and logged. A damaged file is begun again, with all of its KV that still verifies.
//  3. Lookups and loads never wait for a commit, and a source of payloads that stalls holds no lock.
//  4. The directory stays within its size, except during Compact, a repair or an import that evicts, and leaves MinFree on its disk. Files are 0600.
//  5. No prompt text is stored. Token ids are.
package cache

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"sync"
	"time"

	"rekindle/cache/evict"
	"rekindle/cache/internal/blocks"
	"rekindle/cache/internal/boltfile"
	"rekindle/cache/internal/budget"
	"rekindle/cache/internal/history"
	"rekindle/cache/internal/identity"
	"rekindle/cache/internal/origin"
	"rekindle/cache/internal/tier"
	"rekindle/internal/portable"
)

// MinSize is the smallest MaxSize that a store works with.
const MinSize = 1 << 20

// repairWait is how long Open waits for a repair, so that the first requests hit.
const repairWait = 2 * time.Second

// ErrLocked means that another process has the directory open.
var ErrLocked = boltfile.ErrLocked

// Options configure a store.
type Options struct {
	Dir      string
	MaxSize  int64            // of the directory, in bytes; 0 means a fifth of its disk, and at least 20 GiB
	MinFree  int64            // what it leaves free on its disk; 0 means a twentieth of the disk, up to 5 GiB
	MaxAge   time.Duration    // entries unused for longer are removed; 0 keeps them
	Quotas   map[string]int64 // bytes by tenant; a tenant without one may fill the store
	Eviction string           // one of evict.Policies; "" is the default
	Log      *slog.Logger     // nil discards
	Shared   SharedOptions
	// MaxDailyWrites bounds the bytes of KV that are saved within any day; 0 sets no limit.
	MaxDailyWrites int64

	beforeIndexing, afterImportCommit func() // for tests
}

// Store is a cache directory in use. It is safe for concurrent use.
type Store struct {
	opts    Options
	dirLock *os.File
	history *history.History
	blocks  *blocks.Store
	origins *origin.Log
	models  *identity.Table
	budget  *budget.Budget
	tier    *tier.Tier // nil without one
	counts  counts

	recompute recomputeState

	changesTold    sync.Map      // pairs of fingerprints
	unmatchedAfter time.Duration // tests shorten it

	stopHistory context.CancelFunc
	workers     sync.WaitGroup
}

// Open locks the directory and opens its files, replacing any that is damaged.
// A directory that cannot be written gives a store that misses.
func Open(opts Options) (*Store, error) {
	if opts.MaxSize != 0 && opts.MaxSize < MinSize {
		return nil, fmt.Errorf("the cache's size is %d bytes; give it at least 1MiB", opts.MaxSize)
	}
	if _, err := evict.New(opts.Eviction); err != nil {
		return nil, err
	}
	opts.Log = cmp.Or(opts.Log, slog.New(slog.DiscardHandler))
	s := &Store{opts: opts, counts: counts{logged: map[string]time.Time{}}}
	if err := s.lockDir(); errors.Is(err, ErrLocked) {
		return nil, err
	} else if err != nil {
		s.Failed("open the cache directory", err)
	}
	removeSpools(opts.Dir)
	opts.MaxSize = s.orDefaultSize(opts.MaxSize)
	s.opts = opts
	if err := s.openFiles(); err != nil {
		s.dirLock.Close()
		return nil, err
	}
	limits := budget.Options{MaxAge: opts.MaxAge, Quotas: opts.Quotas, Eviction: opts.Eviction, QueueBytes: min(max(opts.MaxSize, 256<<20), 4<<30)}
	limits.MaxDailyWrites, limits.Notes = opts.MaxDailyWrites, s.history.Notes("budget")
	limits.MinFree, limits.Log, limits.BeforeIndexing = opts.MinFree, opts.Log, opts.beforeIndexing
	s.origins = origin.Open(s.history, s.history.File.Limit()/4, opts.MaxAge)
	s.openModels()
	s.unmatchedAfter, limits.Unmatched = unmatchedAfter, s.unmatched
	limits.Asked = s.origins.Asked
	if opts.Shared.Bucket != nil {
		s.tier = tier.Start(s.blocks, s.history, s.models.ProbeOf, sharedDefaults(opts.Shared, opts.MaxAge), s.Failed)
		limits.Saved, s.history.OnAdd = s.tier.OfferChain, s.tier.OfferRecord
	}
	s.budget = budget.Start(s.blocks, limits)
	ctx, stop := context.WithCancel(context.Background())
	s.stopHistory = stop
	s.workers.Go(func() { s.history.Run(ctx) })
	s.blocks.AwaitRepair(repairWait)
	s.awaitRoom()
	return s, nil
}

func (s *Store) lockDir() (err error) {
	if err := os.MkdirAll(s.opts.Dir, 0o700); err != nil {
		return err
	}
	s.dirLock, err = portable.LockDir(s.opts.Dir)
	if errors.Is(err, portable.ErrLocked) {
		return boltfile.LockedError(s.opts.Dir)
	}
	return err
}

func (s *Store) openFiles() (err error) {
	historySize := min(max(s.opts.MaxSize/32, 256<<10), history.MaxSize)
	s.blocks, err = blocks.Open(filepath.Join(s.opts.Dir, "kv.db"), s.opts.MaxSize-historySize, s.opts.Log, s.Failed)
	if err != nil {
		return err
	}
	s.history, err = history.Open(filepath.Join(s.opts.Dir, "history.db"), historySize, s.opts.MaxAge, s.Failed)
	if err != nil {
		s.blocks.File.Close()
	}
	return err
}

// Dir is the cache directory.
func (s *Store) Dir() string { return s.opts.Dir }

// History holds the prefix records.
func (s *Store) History() *History { return s.history }

// Close finishes the queued saves and releases the directory.
func (s *Store) Close() error {
	s.budget.Stop()
	s.stopHistory()
	s.workers.Wait()
	if s.tier != nil {
		s.tier.Close()
	}
	s.history.Flush()
	err := errors.Join(s.budget.Close(), s.history.File.Close())
	s.dirLock.Close()
	return err
}
