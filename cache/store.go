// Package cache keeps KV tensors and prompt-prefix records in bbolt, and can
// share them with other stores through a bucket (shared.go). It knows no HTTP
// and no engine.
//
// Invariants:
//
//  1. xxhash finds; it does not prove. A hit is confirmed by the stored tokens
//     and a SHA-256 of the namespace and all tokens before them (match.go).
//  2. Every payload has a checksum, verified before a caller sees it (load.go).
//  3. Data is committed before anything refers to it (save.go), and eviction
//     takes leaves before their parents (capacity.go).
//  4. Any failure is a miss, counted and logged once. A damaged file is begun
//     again (database.go), with all of its KV that still verifies (salvage.go).
//  5. Lookups and loads never wait for a commit. The save queue is bounded, and
//     dropped saves are counted (queue.go).
//  6. The directory stays within its size, except during Compact or a repair. Files are 0600.
//  7. No prompt text is stored. Token ids are.
package cache

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"rekindle/cache/evict"
)

// MinSize is the smallest MaxSize that a store works with.
const MinSize = 1 << 20

// ErrLocked means that another process has the directory open.
var ErrLocked = errors.New("another rekindle is using the cache directory")

// Options configure a store.
type Options struct {
	Dir      string
	MaxSize  int64            // of the directory, in bytes
	MaxAge   time.Duration    // entries unused for longer are removed; 0 keeps them
	Quotas   map[string]int64 // bytes by tenant; a tenant without one may fill the store
	Eviction string           // one of evict.Policies; "" is the default
	Log      *slog.Logger     // nil discards
	Shared   SharedOptions
}

// Store is a cache directory in use. It is safe for concurrent use.
type Store struct {
	opts    Options
	dirLock *os.File
	db      *database
	history *History
	shared  *tier // nil without one
	queue   queue
	tally   tally

	// Lock order: writing, then noted.
	writing       lock
	checked       *handle                 // the file that has passed checkPages
	indexed       *handle                 // the file that indexes describes
	indexes       map[string]*evict.Index // by tenant
	unwrittenUses map[uint64]time.Time
	usage         atomic.Pointer[map[string]Usage] // as the last writer left it
	upkeepBegan   atomic.Pointer[time.Time]        // nil unless upkeep holds writing
	patience      time.Duration                    // of a hurried save

	noted      sync.Mutex // what readers leave for the next writer
	touched    []touch
	condemned  map[uint64]bool
	unreadable map[uint64]int // failed reads in a row, by key

	stop    context.CancelFunc
	workers sync.WaitGroup
}

// Open locks the directory and opens its files, replacing any that is damaged.
// A directory that cannot be written gives a store that misses.
func Open(opts Options) (*Store, error) {
	if opts.MaxSize < MinSize {
		return nil, fmt.Errorf("the cache's size is %d bytes; give it at least 1MiB", opts.MaxSize)
	}
	if _, err := evict.New(opts.Eviction); err != nil {
		return nil, err
	}
	if opts.Log == nil {
		opts.Log = slog.New(slog.DiscardHandler)
	}
	s := &Store{opts: opts, writing: make(lock, 1), condemned: map[uint64]bool{}, unreadable: map[uint64]int{}, unwrittenUses: map[uint64]time.Time{}, queue: newQueue(opts.MaxSize)}
	s.tally.log, s.patience = opts.Log, hurriedPatience
	if err := s.lockDir(); errors.Is(err, ErrLocked) {
		return nil, err
	} else if err != nil {
		s.Failed("open the cache directory", err)
	}
	if err := s.openFiles(); err != nil {
		s.dirLock.Close()
		return nil, err
	}
	if opts.Shared.Bucket != nil {
		s.shared = newTier(s)
		s.shared.start()
	}
	ctx, stop := context.WithCancel(context.Background())
	s.stop = stop
	s.workers.Go(func() { s.runQueue(ctx) })
	s.workers.Go(func() { s.history.run(ctx) })
	s.awaitSalvage()
	return s, nil
}

func (s *Store) lockDir() (err error) {
	if err := os.MkdirAll(s.opts.Dir, 0o700); err != nil {
		return err
	}
	if s.dirLock, err = os.Open(s.opts.Dir); err != nil {
		return err
	}
	if err = syscall.Flock(int(s.dirLock.Fd()), syscall.LOCK_EX|syscall.LOCK_NB); errors.Is(err, syscall.EWOULDBLOCK) {
		s.dirLock.Close()
		return lockedError(s.opts.Dir)
	}
	return err
}

func lockedError(dir string) error {
	return fmt.Errorf("%w %s; stop it, or set another cache.dir", ErrLocked, dir)
}

func (s *Store) openFiles() (err error) {
	historySize := min(max(s.opts.MaxSize/32, 256<<10), maxHistorySize)
	kvPath := filepath.Join(s.opts.Dir, "kv.db")
	_ = os.Remove(kvPath + compactSuffix) // left by a compaction that was killed, if at all
	if s.db, err = openDatabase(kvPath, s.opts.MaxSize-historySize, kvBuckets, s.queue.askForUpkeep, s.Failed); err != nil {
		return err
	}
	if s.history, err = openHistory(filepath.Join(s.opts.Dir, "history.db"), historySize, s.opts.MaxAge, s.Failed); err != nil {
		s.db.close()
	}
	return err
}

// Dir is the cache directory.
func (s *Store) Dir() string { return s.opts.Dir }

// History holds the prefix records.
func (s *Store) History() *History { return s.history }

// Close finishes the queued saves and releases the directory.
func (s *Store) Close() error {
	s.queue.close()
	s.stop()
	s.workers.Wait()
	if s.shared != nil {
		s.shared.close()
	}
	s.history.flush()
	s.writing.Lock()
	defer s.writing.Unlock()
	s.commitLastUses()
	err := errors.Join(s.db.close(), s.history.db.close())
	s.dirLock.Close()
	return err
}
