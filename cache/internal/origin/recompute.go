package origin

import (
	"crypto/rand"
	"maps"
	"time"

	"github.com/cespare/xxhash/v2"

	"rekindle/cache/internal/blocks"
)

// A recomputation stores a chain's tokens again under another model. It has an id as a request has, but no conversation
// of its own: what it saves belongs to the conversations that have the chain. Any purge withdraws it, whatever that purge names.

type recomputation struct {
	chain  Mark
	pinned bool
	purges Purges
	began  time.Time
}

type recomputations struct {
	byID   map[uint64]recomputation
	purges Purges
}

// Purges counts those that have begun and ended. Tokens that were read under one value may be stored only while it holds.
type Purges struct{ begun, ended int }

// Mark stands for a chain's tenant, salt and tokens.
type Mark struct {
	tenant    string
	salt, end uint64
}

// MarkOf takes a chain that has tokens.
func MarkOf(c blocks.Chain) Mark {
	plain, _ := c.Namespace.SplitVariant()
	return Mark{plain.Tenant, xxhash.Sum64String(plain.Salt), blockEnds(c.Tokens, len(c.Tokens))[0]}
}

func (l *Log) eachOwner(m Mark, visit func(*conversation)) {
	var owners []*conversation // visit may change the list
	l.each(func(c *conversation) {
		if c.Tenant == m.tenant && c.Salt == m.salt && c.Prefixes.has(m.end) {
			owners = append(owners, c)
		}
	})
	for _, c := range owners {
		if c.size > 0 { // otherwise it has just been forgotten
			visit(c)
		}
	}
}

// Owner names the latest conversation that has a chain, or gives "". It also reports whether that is more than an opening.
func (l *Log) Owner(m Mark) (key string, continued bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.eachOwner(m, func(c *conversation) { key, continued = c.key, c.Continued })
	return key, continued
}

// Purges is their count now.
func (l *Log) Purges() Purges {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.again.purges
}

// Purging withdraws every recomputation that has been planned so far, or is planned before done is called.
func (l *Log) Purging() (done func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.again.purges.begun++
	return func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.again.purges.ended++
	}
}

// BeginRecomputation returns the id to save a chain under, whose tokens were read when Purges had this value.
func (l *Log) BeginRecomputation(chain Mark, pinned bool, purges Purges) (id string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.again.byID == nil {
		l.again.byID = map[uint64]recomputation{}
	}
	maps.DeleteFunc(l.again.byID, func(_ uint64, r recomputation) bool { return time.Since(r.began) > longestRequest })
	id = rand.Text()
	l.again.byID[xxhash.Sum64String(id)] = recomputation{chain, pinned, purges, time.Now()}
	return id
}

func (all *recomputations) withdrawn(id uint64) bool {
	r, found := all.byID[id]
	return found && (r.purges != all.purges || r.purges.begun != r.purges.ended)
}

// noteRecomputed changes the conversations that a recomputation saves for. It is false for any other id.
func (l *Log) noteRecomputed(id string, change func(*conversation)) bool {
	key := xxhash.Sum64String(id)
	r, found := l.again.byID[key]
	if found && !l.again.withdrawn(key) {
		l.eachOwner(r.chain, func(c *conversation) {
			change(c)
			l.changed(c)
		})
	}
	return found
}
