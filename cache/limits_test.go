package cache

import (
	"strings"
	"testing"
)

// askWhole saves a prompt for a request, and returns the record that the proxy would keep of it.
func askWhole(t *testing.T, s *Store, id string, p prompt, end uint64) *PrefixRecord {
	t.Helper()
	hashes := []PrefixHash{{Key: end, Bytes: 100}}
	s.NoteRequest(Request{ID: id, Tenant: p.Namespace.Tenant, Hashes: hashes, Turns: []uint64{end}})
	must(t, s.Save(ForRequest(ctx, id), p.Chain, p.block))
	return &PrefixRecord{Hashes: hashes}
}

func TestALimitThatStopsASaveIsNamedAlsoAfterARestart(t *testing.T) {
	for limit, options := range map[Limit]Options{
		DailyWritesLimit: {MaxDailyWrites: 1 << 20},
		SizeLimit:        {MaxSize: 16 << 20},
		DiskLimit:        {MinFree: 1 << 60},
		QuotaLimit:       {Quotas: map[string]int64{"team": 1 << 20}},
	} {
		t.Run(string(limit), func(t *testing.T) {
			options.Dir = memoryDir(t)
			s := open(t, options)
			if limit != DiskLimit {
				if small := askWhole(t, s, "small", newPrompt(1, 8, 4<<10).of("team"), 1); s.Refused(small) != "" || s.Counters().Limited != "" {
					t.Errorf("a prompt that fits was refused for %q: %s", s.Refused(small), s.Counters().Limited)
				}
			}
			large := askWhole(t, s, "large", newPrompt(2, 320, 64<<10).of("team"), 2)
			for range 2 {
				// One tenant's quota is no news for the others.
				if warning := s.Counters().Limited; s.Refused(large) != limit || strings.Contains(warning, string(limit)) == (limit == QuotaLimit) {
					t.Errorf("refused for %q, with the warning %q", s.Refused(large), warning)
				}
				s = reopen(t, s)
			}
		})
	}
}

func TestALimitThatIsLiftedIsNoLongerBlamed(t *testing.T) {
	s, p := open(t, Options{Dir: memoryDir(t), MaxDailyWrites: 1 << 20}), newPrompt(1, 400, 4<<10)
	askWhole(t, s, "first", p, 1)
	s.SetMaxDailyWrites(1 << 30)
	if warning := s.Counters().Limited; warning != "" {
		t.Error(warning)
	}
	if limit := s.Refused(askWhole(t, s, "again", p, 1)); limit != "" {
		t.Errorf("a prompt that is now stored was refused for %q", limit)
	}
}
