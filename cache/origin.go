package cache

import (
	"context"

	"rekindle/cache/internal/blocks"
	"rekindle/cache/internal/budget"
	"rekindle/cache/internal/origin"
)

// Request is what ties a request to its conversation.
type Request = origin.Request

// NoteRequest enters a request in the conversation that it continues, or in a new one.
// Only hashes are kept. A second call for the same id does nothing.
func (s *Store) NoteRequest(r Request) { s.origins.NoteRequest(r) }

// NotePrompt records the tokens of a request's prompt, in the namespace of its blocks. whole promises that they are not
// just its start: whatever follows a whole prompt is taken for the conversation's own, and goes with its purge.
func (s *Store) NotePrompt(requestID string, prompt Chain, whole bool) {
	if requestID != "" && len(prompt.Tokens) > 0 {
		s.origins.NotePrompt(requestID, prompt.Sized(), whole)
	}
}

// NoteResponse records the id under which a request's reply is kept outside the store.
func (s *Store) NoteResponse(requestID, responseID string) {
	s.origins.NoteResponse(requestID, responseID)
}

// CollectChains is for a request that is yet to begin, and whose prompt is wanted in the store. done returns the
// prompt's chains, and must be called once. Until then the request's saves rank with pins under MaxDailyWrites.
func (s *Store) CollectChains(requestID string) (done func() []Chain) {
	return s.origins.Collect(requestID)
}

// Purged reports whether a request's conversation or tenant has been purged since it began. Nothing of it may be kept then.
func (s *Store) Purged(requestID string) bool { return s.origins.Purged(requestID, "") }

// Evicted reports whether the KV of the record's prompt reached the disk, and the store has had to evict since.
// If that prompt then misses, it was the store that gave it up, whatever else has happened to its engine.
func (s *Store) Evicted(r *PrefixRecord) bool {
	return len(r.Hashes) > 0 && s.budget.LastEviction().After(r.At) && s.origins.WasSaved(r.Hashes[len(r.Hashes)-1].Key)
}

// Refused says what kept the KV of the record's prompt, or a part of it, off the disk. It is "" if nothing is known to have.
func (s *Store) Refused(r *PrefixRecord) Limit {
	if len(r.Hashes) == 0 {
		return ""
	}
	return Limit(s.origins.WhyUnsaved(r.Hashes[len(r.Hashes)-1].Key))
}

type requestKey struct{}

// ForRequest returns a context whose saves belong to a request. They go with its conversation's purge, and are dropped after one.
func ForRequest(ctx context.Context, requestID string) context.Context {
	return context.WithValue(ctx, requestKey{}, requestID)
}

// beginSave notes whose a chain is before any of it is written.
func (s *Store) beginSave(ctx context.Context, c blocks.Chain, dropIfBusy bool) budget.Terms {
	id, _ := ctx.Value(requestKey{}).(string)
	terms := budget.Terms{DropIfBusy: dropIfBusy, Request: id}
	if id != "" {
		s.origins.NoteSave(id, c)
		terms.Withdrawn = func() bool { return s.origins.Purged(id, c.Namespace.Fingerprint) }
		terms.Likely = func() (int, bool) { return s.origins.Likely(id, c) }
		terms.Ended = func(added []uint64, refused Limit) {
			s.origins.NoteSaved(id, added, string(refused))
			s.history.AfterCommit(s.ReserveSave())
		}
	}
	return terms
}

// ServedModels lists the models that the backends have, or last had.
func (s *Store) ServedModels() []origin.ServedModel { return s.origins.ServedModels() }
