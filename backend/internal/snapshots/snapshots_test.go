package snapshots

import (
	"slices"
	"strings"
	"testing"

	"rekindle/cache"
)

func TestSnapshotsStandWhereLaterPromptsLeave(t *testing.T) {
	for name, c := range map[string]struct {
		prompt Prompt
		want   []Place
	}{
		"a first turn":             {Prompt{Tokens: 700, SystemEnd: 400, LastMessageEnd: 690}, []Place{{400, true}, {690, false}}},
		"a short follow-up":        {Prompt{Tokens: 740, Resumed: 700, SystemEnd: 400, LastMessageEnd: 730, Fork: 700}, nil},
		"a document":               {Prompt{Tokens: 3000}, []Place{{2487, false}, {2999, false}}},
		"a second question on it":  {Prompt{Tokens: 3000, Resumed: 2487, Fork: 2970}, []Place{{2970, true}}},
		"the same prompt again":    {Prompt{Tokens: 3000, Resumed: 2487, Fork: 3000}, []Place{{2999, false}}},
		"a long prefill":           {Prompt{Tokens: 12000}, []Place{{4096, false}, {8192, false}, {11487, false}, {11999, false}}},
		"only a template's header": {Prompt{Tokens: 60, SystemEnd: 20, Fork: 5}, nil},
	} {
		if got := Places(c.prompt); !slices.Equal(got, c.want) {
			t.Errorf("%s: got %v, want %v", name, got, c.want)
		}
	}
}

func TestAGrowingConversationKeepsFewSnapshotsAndItsLastingOnes(t *testing.T) {
	store, err := cache.Open(cache.Options{Dir: t.TempDir(), MaxSize: 64 << 20})
	if err != nil {
		t.Fatal(err)
	}
	defer store.Close()
	const turn, system, end = 100, 300, 6000
	upTo := func(n int) cache.Chain { return cache.Chain{Tokens: make([]int32, n)} }
	for n := turn; n <= end; n += turn {
		if err := Save(t.Context(), store, upTo(n), n == system, 5, strings.NewReader("state")); err != nil {
			t.Fatal(err)
		}
		if err := Thin(t.Context(), store, upTo(n)); err != nil {
			t.Fatal(err)
		}
	}
	kept := map[int]bool{}
	for fork := turn; fork <= end; fork += turn {
		resumed := Find(store, upTo(fork)).Tokens
		if kept[resumed] = true; fork-resumed > (end-fork)/2 {
			t.Errorf("a fork at %d resumes at %d", fork, resumed)
		}
	}
	if !kept[system] || len(kept) > 20 {
		t.Errorf("kept %v", kept)
	}

	if err := Discard(t.Context(), store, upTo(end)); err != nil {
		t.Fatal(err)
	}
	if got := Find(store, upTo(end)).Tokens; got != end-turn {
		t.Errorf("after the last snapshot was discarded, the furthest is at %d", got)
	}
	if verdict, err := store.Verify(t.Context()); err != nil || verdict.Checked != len(kept)-1 || verdict.Damaged+int(verdict.DamagedFiles) > 0 {
		t.Errorf("the store has %+v (%v), want %d snapshots", verdict, err, len(kept)-1)
	}
}
