package cache

import (
	"context"
	"encoding/json"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"rekindle/cache/internal/origin"
)

const (
	// A model may have so many conversations recomputed that no request has used. Each that is used pays for two.
	recomputeCredit, usedRecomputeCredit = 16, 2
	// A conversation that takes longer than this counts for several.
	timePerCredit = 2 * time.Minute
	// maxRecorded bounds each list in a recomputeRecord.
	maxRecorded = 512
)

// recomputeRecord is what has been recomputed for one model. It has only times and counts, so no purge need remove it.
type recomputeRecord struct {
	Done   []int64   `json:"done,omitempty"`   // the stamps of the conversations that are not to be tried again
	Worked []period  `json:"worked,omitempty"` // when its engine was saving such work
	Spent  float64   `json:"spent,omitempty"`  // of recomputeCredit
	Purged time.Time `json:"purged,omitzero"`  // when the model last was; nothing older may come back
}

// period is a start and an end, in Unix nanoseconds.
type period [2]int64

func (p period) has(t time.Time) bool { return p[0] <= t.UnixNano() && t.UnixNano() <= p[1] }

// stamp tells a conversation's chain from the others, until it is used again.
func (o Outdated) stamp() int64 { return o.used.UnixNano() + int64(len(o.Tokens)) }

type recomputeState struct {
	mu      sync.Mutex // held while a record is changed
	version atomic.Int64
}

func (s *Store) recomputeNotes() Notes { return s.history.Notes("recomputed") }

func (s *Store) recomputed(m Model) (r recomputeRecord) {
	_ = json.Unmarshal(s.recomputeNotes().Note(m.Fingerprint()), &r) // there is none for most models
	return r
}

func (s *Store) changeRecomputed(m Model, change func(*recomputeRecord)) {
	s.recompute.mu.Lock()
	defer s.recompute.mu.Unlock()
	r, notes := s.recomputed(m), s.recomputeNotes()
	change(&r)
	r.Done, r.Worked = r.Done[max(len(r.Done)-maxRecorded, 0):], r.Worked[max(len(r.Worked)-maxRecorded, 0):]
	note, _ := json.Marshal(r) // plain data
	notes.SetNote(m.Fingerprint(), note)
	s.history.AfterCommit(s.ReserveSave())
	for fingerprint := range notes.All() {
		if _, known := s.Model(fingerprint); !known {
			notes.DeleteNote(fingerprint)
		}
	}
}

// OutdatedVersion changes whenever Outdated or RecomputeCredit may have more to offer.
func (s *Store) OutdatedVersion() int64 { return s.recompute.version.Load() }

// RecomputeImported is for the end of an import, once its KV and its pin are stored. What fits no engine here is then
// computed from its tokens: by a running proxy as soon as the engine is idle, and otherwise after the next start.
func (s *Store) RecomputeImported() {
	for _, m := range s.Models() {
		if s.recomputed(m).Spent > 0 {
			s.changeRecomputed(m, func(r *recomputeRecord) { r.Spent = 0 })
		}
	}
	s.recompute.version.Add(1)
}

// RecomputeCredit is how many more conversations may be recomputed for a model, unless requests use some. Pins need none.
func (s *Store) RecomputeCredit(m Model) int {
	return max(int(recomputeCredit-s.recomputed(m).Spent), 0)
}

// NoteRecomputedUsed records that a request has reused a recomputed conversation.
func (s *Store) NoteRecomputedUsed(m Model) {
	had := s.RecomputeCredit(m)
	s.changeRecomputed(m, func(r *recomputeRecord) { r.Spent = max(r.Spent-usedRecomputeCredit, 0) })
	if had == 0 {
		s.recompute.version.Add(1)
	}
}

// purging keeps what a purge removes from being recomputed from tokens that were read before its end.
func (s *Store) purging() (done func()) {
	ended := s.origins.Purging()
	return func() {
		ended()
		s.recompute.version.Add(1)
	}
}

// notePurgedModels keeps their prompts from coming back from the KV of their predecessors.
func (s *Store) notePurgedModels(fingerprints []string) {
	for _, fingerprint := range fingerprints {
		if m, known := s.Model(fingerprint); known {
			s.changeRecomputed(m, func(r *recomputeRecord) { r.Purged = time.Now() })
		}
	}
}

// Recomputation is the work on one outdated prompt. It is for one goroutine, which must Close it.
type Recomputation struct {
	Outdated
	// ID stands where a request's would. What is saved under it goes with the prompt's conversation, and is dropped after any purge.
	ID string

	took time.Duration
}

// Begin lets a pin's old KV be evicted until Close, so that the two need not fit side by side.
func (o Outdated) Begin(ctx context.Context) *Recomputation {
	s := o.scan.store
	if o.Pin != "" {
		_ = s.budget.ReleaseChains(ctx, o.Pin, o.replaces) // after a failure, Finish says whether there was room
	}
	return &Recomputation{Outdated: o, ID: s.origins.BeginRecomputation(origin.MarkOf(o.old), o.Pin != "", o.scan.purges)}
}

// replaces reports whether a pin's chain is this prompt's old KV, on any rank.
func (o Outdated) replaces(c Chain) bool {
	plain, _ := c.Namespace.SplitVariant()
	return o.scan.modelOf(c.Namespace) != nil && plain.Tenant == o.Tenant && plain.Salt == o.Salt && slices.Equal(AsText(c).Tokens, o.Tokens)
}

// Wanted is false after a purge, once the pin has gone, and for a conversation that a request has computed meanwhile.
func (r *Recomputation) Wanted() bool {
	s := r.scan.store
	switch {
	case s.Purged(r.ID):
		return false
	case r.Pin == "":
		return len(r.storedNow()) == 0
	}
	return slices.ContainsFunc(s.Pins(), func(p Pin) bool { return p.Name == r.Pin && slices.ContainsFunc(p.Chains, r.replaces) })
}

// Worked records that the engine has been at it since then, and reports whether it may go on.
func (r *Recomputation) Worked(since time.Time) (goOn bool) {
	now := time.Now()
	cost := func() float64 { return max(float64(r.took)/float64(timePerCredit), float64(min(r.took, 1))) }
	before := cost()
	r.took += max(now.Sub(since), 1)
	r.scan.store.changeRecomputed(r.scan.now, func(record *recomputeRecord) {
		record.Worked = append(record.Worked, period{since.UnixNano(), now.UnixNano()})
		if r.Pin == "" {
			record.Spent += cost() - before
		}
		goOn = r.Pin != "" || record.Spent <= recomputeCredit
	})
	return goOn
}

// Finish is for when the engine's saves have ended, or it has failed. A conversation is not listed again either way.
// A pin moves to the new KV, unless the store lacks some of that.
func (r *Recomputation) Finish(ctx context.Context) error {
	s := r.scan.store
	if s.Purged(r.ID) {
		return errors.New("a purge has interrupted it")
	}
	chains := r.storedNow()
	if r.Pin == "" {
		s.changeRecomputed(r.scan.now, func(record *recomputeRecord) { record.Done = append(record.Done, r.stamp()) })
	}
	switch {
	case len(chains) == 0:
		return errors.New("the store has not kept it; check that cache.max_size, cache.max_daily_writes, the disk and any quota leave room")
	case r.Pin != "":
		return s.budget.ReplaceChains(ctx, r.Pin, r.replaces, chains)
	}
	return nil
}

// Close holds a pin's old KV again, if the pin still has it.
func (r *Recomputation) Close(ctx context.Context) {
	if r.Pin != "" {
		_ = r.scan.store.budget.ReleaseChains(ctx, r.Pin, nil) // the store reports its own failures, and holds it at its next start
	}
}
