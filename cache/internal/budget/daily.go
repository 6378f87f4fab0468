package budget

import (
	"encoding/json"
	"maps"
	"math"
	"sync"
	"time"

	"rekindle/cache/internal/blocks"
)

const ledgerNote = "writes"

// Notes is what the budget needs of the history.
type Notes interface {
	Note(key string) []byte
	SetNoteFunc(key string, value func() []byte)
}

// ledger is what a restart must not forget of writing and evicting. It has its own lock, so that readers wait for no commit.
type ledger struct {
	notes Notes // may be nil

	mu      sync.Mutex
	limit   int64
	Written map[int64]int64 `json:"written"` // bytes, by the hour since 1970
	Evicted time.Time       `json:"evicted"` // when a block last was
	Stopped stoppage        `json:"stopped,omitzero"`
}

func openLedger(notes Notes, limit int64) *ledger {
	l := &ledger{notes: notes, limit: limit, Written: map[int64]int64{}}
	if notes != nil {
		_ = json.Unmarshal(notes.Note(ledgerNote), l) // there is none in a new store
	}
	return l
}

func hourOf(t time.Time) int64 { return t.Unix() / 3600 }

// counts reports whether an hour overlaps the last day. One that is far ahead was noted before the clock was set back.
func counts(hour int64, now time.Time) bool { return hourOf(now)-24 <= hour && hour <= hourOf(now)+24 }

func (l *ledger) change(do func()) {
	l.mu.Lock()
	do()
	l.mu.Unlock()
	if l.notes != nil {
		l.notes.SetNoteFunc(ledgerNote, l.encode)
	}
}

func (l *ledger) encode() []byte {
	l.mu.Lock()
	defer l.mu.Unlock()
	text, _ := json.Marshal(l) // plain data
	return text
}

func (l *ledger) spend(bytes int64, now time.Time) {
	if bytes == 0 {
		return
	}
	l.change(func() {
		maps.DeleteFunc(l.Written, func(hour, _ int64) bool { return !counts(hour, now) })
		l.Written[hourOf(now)] += bytes
	})
}

func (l *ledger) spent(now time.Time) (bytes, limit int64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for hour, written := range l.Written {
		if counts(hour, now) {
			bytes += written
		}
	}
	return bytes, l.limit
}

// DailyWrites returns the bytes written in the last day, and their limit or 0.
func (b *Budget) DailyWrites() (bytes, limit int64) { return b.ledger.spent(time.Now()) }

// SetMaxDailyWrites replaces Options.MaxDailyWrites.
func (b *Budget) SetMaxDailyWrites(limit int64) {
	b.ledger.mu.Lock()
	defer b.ledger.mu.Unlock()
	b.ledger.limit = limit
}

// LastEviction is when a block was last evicted, also before a restart.
func (b *Budget) LastEviction() time.Time {
	b.ledger.mu.Lock()
	defer b.ledger.mu.Unlock()
	return b.ledger.Evicted
}

// prospects say how much of a chain is worth scarce writes, in leading tokens.
type prospects struct{ likely, pinned int }

// allowance is how much more the day may write for a node that ends after this many tokens of the chain.
// Any KV may use three quarters of the limit. The rest is for what is likely to return, and its last part for pins.
func (s *save) allowance(end int) int64 {
	spent, limit := s.budget.DailyWrites()
	if limit == 0 {
		return math.MaxInt64
	}
	if s.prospects == nil {
		s.prospects = s.weigh()
	}
	switch {
	case end <= s.prospects.pinned:
	case end <= s.prospects.likely:
		limit -= limit / 16
	default:
		limit -= limit / 4
	}
	return limit - spent
}

func (s *save) weigh() *prospects {
	p, c := &prospects{}, s.chain
	if s.terms.Likely != nil {
		likely, asked := s.terms.Likely()
		if asked {
			p.pinned = len(c.Tokens)
		}
		if likely > 0 {
			p.likely = likely + c.BlockTokens // a shared prefix ends within the next block, and its snapshot needs the rows up to there
		}
	}
	for _, pin := range s.budget.pins {
		for _, pinned := range pin.Chains {
			if root := c.Namespace.Root(); root != pinned.Namespace.Root() && root != pinned.Namespace.ForTurns().Root() {
				continue
			}
			shared := blocks.SharedTokens(c.Tokens, pinned.Tokens)
			if shared == len(pinned.Tokens) {
				shared += c.BlockTokens
			}
			p.pinned = max(p.pinned, shared)
		}
	}
	return p
}

// endOf is the position after the chain's block with this index.
func (s *save) endOf(index int) int { return min((index+1)*s.chain.BlockTokens, len(s.chain.Tokens)) }
