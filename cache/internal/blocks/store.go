// Package blocks keeps KV in a tree of token blocks: it matches a prompt against
// the tree, loads payloads, and commits or removes nodes. It does not decide
// what is kept.
//
// Invariants:
//
//  1. xxhash finds; it does not prove. A hit is confirmed by the stored tokens
//     and a SHA-256 of the namespace and all tokens before them.
//  2. Every payload has a checksum, verified before a caller sees it.
//  3. A node is committed with or after its payload and its parent, and removed before its parent.
//  4. Lookups and loads never write, and never wait for a commit. They leave what they learn for the next Writer.
//  5. The caller uses one Writer at a time.
package blocks

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"rekindle/cache/internal/boltfile"
)

// Store is the KV file. Its own methods are safe for concurrent use.
type Store struct {
	File   *boltfile.File
	log    *slog.Logger
	upkeep chan struct{}
	repair repairState // only the Writer uses it

	mu           sync.Mutex
	uses         []Use
	damaged      map[uint64]bool // hidden from lookups until a Writer has removed them
	readFailures map[uint64]int  // in a row, by key
}

// Use is a load of the chain that ends in Key.
type Use struct {
	Key    uint64
	Tenant string
	At     time.Time
}

// Open opens the file at path, or begins one. It tells failed of every failure that it hides.
func Open(path string, maxSize int64, log *slog.Logger, failed func(string, error)) (s *Store, err error) {
	s = &Store{log: log, upkeep: make(chan struct{}, 1), damaged: map[uint64]bool{}, readFailures: map[uint64]int{}}
	s.File, err = boltfile.Open(boltfile.Options{Path: path, MaxSize: maxSize, Buckets: buckets, Failed: failed, NeedsRepair: s.RequestUpkeep})
	return s, err
}

// RequestUpkeep asks for a Writer to run soon, without waiting for one.
func (s *Store) RequestUpkeep() {
	select {
	case s.upkeep <- struct{}{}:
	default:
	}
}

// UpkeepRequests receives after RequestUpkeep, which readers call when they find damage.
func (s *Store) UpkeepRequests() <-chan struct{} { return s.upkeep }

// Report counts a failure, unless err is nil or has been counted already.
func (s *Store) Report(step string, err error) {
	if err != nil && !errors.Is(err, boltfile.ErrUnavailable) {
		s.File.Failed(step, err)
	}
}

// Writer returns the writer of the open file, whose pages have been checked.
func (s *Store) Writer(ctx context.Context) (Writer, error) {
	if len(s.Damaged()) > 0 {
		s.File.Suspect() // damage seldom comes alone
	}
	h, err := s.File.Writable(ctx)
	return Writer{s, h}, err
}

// Survey is boltfile.File.Survey. Until done has been called, the Writer may only Commit, with nothing Outgrown, and Stage.
func (s *Store) Survey(ctx context.Context, read func(boltfile.Tx) error, done func(error)) Writer {
	return Writer{s, s.File.Survey(ctx, read, done)}
}

// MarkUsed tells the next writer that the part of m that is on the disk was needed.
func (s *Store) MarkUsed(m Match) {
	const maxUses = 1 << 16 // reached only while no write succeeds
	local := m.Local()
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(local) > 0 && len(s.uses) < maxUses {
		last := local[len(local)-1]
		s.uses = append(s.uses, Use{last.node.Key, last.tenant, time.Now()})
	}
}

// TakeUses returns the uses since the last call.
func (s *Store) TakeUses() []Use {
	s.mu.Lock()
	defer s.mu.Unlock()
	uses := s.uses
	s.uses = nil
	return uses
}

// markDamaged hides a node from lookups at once, and leaves its removal to the next writer.
func (s *Store) markDamaged(key uint64, cause error) {
	s.File.Failed("verify a block", cause)
	s.mu.Lock()
	s.damaged[key] = true
	s.mu.Unlock()
	s.RequestUpkeep()
}

func (s *Store) isDamaged(key uint64) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.damaged[key]
}

// Damaged lists the nodes whose payloads have failed their checksums.
func (s *Store) Damaged() []uint64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Keys(s.damaged))
}

// ForgetDamaged is called once those nodes have been removed, so that they can be saved again.
func (s *Store) ForgetDamaged(keys []uint64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, key := range keys {
		delete(s.damaged, key)
	}
}
