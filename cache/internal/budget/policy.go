package budget

import (
	"crypto/rand"
	"encoding/json"
	"slices"
	"strconv"
	"time"

	"github.com/cespare/xxhash/v2"

	"rekindle/cache/evict"
)

const (
	lessonsNote  = "eviction"
	lessonsEvery = 5 * time.Minute // a kill loses what was learnt since

	// In a small store the note takes less, so that it fits in the history file.
	maxLessonsBytes = 128 << 10
)

// announce tells the eviction policy of the whole chain, before room is made for any of it: the path so far, and then these keys.
func (s *save) announce(terminal bool, keys ...uint64) {
	if s.terms.Request == "" {
		s.terms.Request = rand.Text()
	}
	save := evict.Save{Keys: slices.Concat(s.path, keys), At: s.now, Request: s.terms.Request, Terminal: terminal, Wanted: s.isAsked()}
	b, tenant := s.budget, s.chain.Namespace.Tenant
	s.index().Saving(save)
	b.replayLater(func(map[string]*evict.Index) { b.indexFor(tenant).Saving(save) })
	s.budget.learnt = true
}

// isAsked reports whether a user has asked for the chain to be stored.
func (s *save) isAsked() (asked bool) {
	if s.terms.Likely != nil {
		_, asked = s.terms.Likely()
	}
	return asked
}

// lessonsKey keeps a tenant's name out of the note.
func lessonsKey(tenant string) string { return strconv.FormatUint(xxhash.Sum64String(tenant), 16) }

// keepLessons notes what the eviction policy has learnt, for after a restart.
func (b *Budget) keepLessons() {
	if b.hasIndexes() {
		b.noteLessons()
	}
}

func (b *Budget) noteLessons() {
	if b.opts.Notes == nil {
		return
	}
	byTenant := map[string]json.RawMessage{}
	for tenant, index := range b.indexes {
		if lessons := index.Lessons(int(min(b.store.File.Limit()/128, maxLessonsBytes)) / len(b.indexes)); lessons != nil {
			byTenant[lessonsKey(tenant)] = lessons
		}
	}
	text, _ := json.Marshal(byTenant) // valid JSON
	b.opts.Notes.SetNoteFunc(lessonsNote, func() []byte { return text })
	b.lessonsKept, b.learnt = time.Now(), false
}

// resumeLessons ends the reading of the indexes.
func (b *Budget) resumeLessons() {
	var byTenant map[string]json.RawMessage
	if b.opts.Notes != nil {
		_ = json.Unmarshal(b.opts.Notes.Note(lessonsNote), &byTenant) // there is none in a new store
	}
	for tenant, index := range b.indexes {
		index.Resume(byTenant[lessonsKey(tenant)], time.Now())
	}
	b.lessonsKept = time.Now()
}
