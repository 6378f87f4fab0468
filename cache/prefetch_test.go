package cache

import (
	"testing"
	"time"
)

func TestPrefetchReadsTheSharedPartOfTheRecordsOwnChain(t *testing.T) {
	s := open(t, Options{})
	const tokenBytes = 100
	served := func(p prompt) *PrefixRecord {
		r := &PrefixRecord{Fingerprint: "model", Tenant: p.Namespace.Tenant, Hashes: []PrefixHash{{Key: 1, Bytes: 500}, {Key: 2, Bytes: 1000}}}
		r.At = time.Now()
		p.save(t, s)
		time.Sleep(2 * time.Since(r.At)) // so that the next chain is further from it than its own
		return r
	}
	older, wanted := served(newPrompt(1, 16, tokenBytes)), newPrompt(2, 40, tokenBytes)
	state := wanted.cut(36)
	state.Namespace = state.Namespace.ForTurns()
	state.snapshot(t, s)
	record := served(wanted)
	served(newPrompt(3, 8, tokenBytes))
	s = reopen(t, s)

	stranger := *record
	stranger.Tenant = "another"
	for name, c := range map[string]struct {
		record         *PrefixRecord
		shared, tokens int
	}{
		"rows and snapshot": {record, 2, 40 + 36},
		"half of it":        {record, 1, 20},
		"an older one":      {older, 2, 16},
		"another tenant":    {&stranger, 2, 0},
	} {
		if got := s.Prefetch(ctx, c.record, c.shared); got != int64(c.tokens*tokenBytes) {
			t.Errorf("%s: read %d bytes, want %d", name, got, c.tokens*tokenBytes)
		}
	}
	if read := s.Counters().BytesRead; read != 0 {
		t.Errorf("%d bytes count as handed to an engine", read)
	}
}
