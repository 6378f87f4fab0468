package snapshots

import (
	"bytes"
	"cmp"
	"math"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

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

// The sizes of two real models in 16 bits.
const (
	gemmaState, gemmaToken = 416 << 20, 80 << 10 // Gemma 3 27B
	qwenState, qwenToken   = 49 << 20, 32 << 10  // Qwen3.5 9B
)

func positions(places []Place) (at []int) {
	for _, p := range places {
		at = append(at, p.At)
	}
	return at
}

func TestLargeSnapshotsStandFurtherApart(t *testing.T) {
	for name, c := range map[string]struct {
		prompt Prompt
		want   []int
	}{
		"Qwen, 32K":                   {Prompt{Tokens: 32768, StateBytes: qwenState, TokenBytes: qwenToken}, []int{4096, 8192, 12288, 16384, 20480, 24576, 28672, 32255, 32767}},
		"Gemma, a document":           {Prompt{Tokens: 3000, StateBytes: gemmaState, TokenBytes: gemmaToken}, []int{2487, 2999}},
		"Gemma, 12K":                  {Prompt{Tokens: 12000, StateBytes: gemmaState, TokenBytes: gemmaToken}, []int{11487, 11999}},
		"Gemma, 32K":                  {Prompt{Tokens: 32768, StateBytes: gemmaState, TokenBytes: gemmaToken}, []int{12288, 24576, 32255, 32767}},
		"Gemma, 64K":                  {Prompt{Tokens: 65536, StateBytes: gemmaState, TokenBytes: gemmaToken}, []int{12288, 24576, 36864, 49152, 61440, 65023, 65535}},
		"Gemma, the last 12K of 64K":  {Prompt{Tokens: 65536, Resumed: 53000, StateBytes: gemmaState, TokenBytes: gemmaToken}, []int{65023, 65535}},
		"no rows":                     {Prompt{Tokens: 32768, StateBytes: 200 << 20}, []int{16384, 32255, 32767}},
		"a state beyond any budget":   {Prompt{Tokens: 9000, SystemEnd: 400, Fork: 900, StateBytes: 1 << 40}, []int{400, 900, 8999}},
		"sizes that would overflow":   {Prompt{Tokens: 9000, StateBytes: 1, TokenBytes: math.MaxInt64}, []int{4096, 8487, 8999}},
		"an engine that affords none": {Prompt{Tokens: 24000, SystemEnd: 400, Fork: 23990, Most: -1}, []int{23999}},
		"one that affords 1":          {Prompt{Tokens: 24000, SystemEnd: 400, Fork: 900, Most: 1}, []int{400, 23999}},
		"one that affords 3":          {Prompt{Tokens: 24000, SystemEnd: 400, Fork: 900, Most: 3}, []int{400, 900, 23487, 23999}},
		"one that affords 4":          {Prompt{Tokens: 24000, SystemEnd: 400, Fork: 900, Most: 4}, []int{400, 900, 12288, 23487, 23999}},
	} {
		if got := positions(Places(c.prompt)); !slices.Equal(got, c.want) {
			t.Errorf("%s: got %v, want %v", name, got, c.want)
		}
	}
}

func anyPrompt(t *rapid.T) Prompt {
	tokens := rapid.IntRange(1, 300_000).Draw(t, "tokens")
	within := rapid.OneOf(rapid.Just(0), rapid.IntRange(0, tokens), rapid.IntRange(max(tokens-200, 0), tokens))
	return Prompt{
		Tokens: tokens, Resumed: within.Draw(t, "resumed"), SystemEnd: within.Draw(t, "system"),
		LastMessageEnd: within.Draw(t, "last"), Fork: within.Draw(t, "fork"), Opening: rapid.Bool().Draw(t, "opening"),
		StateBytes: rapid.Int64Range(1, 2048).Draw(t, "state") << 20, TokenBytes: rapid.Int64Range(0, 512).Draw(t, "token") << 10,
	}
}

func TestTheBudgetBoundsTheOptionalPlacesAndNeverCostsAnExpectedOne(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		p := anyPrompt(t)
		unaffordable := p
		unaffordable.StateBytes = math.MaxInt64
		got, expected := Places(p), Places(unaffordable)
		for _, place := range expected {
			if !slices.Contains(got, place) {
				t.Fatalf("%v lacks %v", got, place)
			}
		}
		budget := max(512<<20, int64(p.Tokens-p.Resumed)*p.TokenBytes/2)
		if spent := int64(len(got)-len(expected)) * p.StateBytes; len(expected) > 4 || spent > budget {
			t.Fatalf("%v spends %d of %d bytes beside %v", got, spent, budget, expected)
		}
		last := p.Resumed + MinGap - 1
		for _, place := range got {
			if place.At <= last || place.At >= p.Tokens {
				t.Fatalf("%v is out of order or out of bounds", got)
			}
			last = place.At
		}
	})
}

func TestAnEngineGetsNoMorePlacesThanItAffordsAndTheLastingOnesFirst(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		p := anyPrompt(t)
		end := min(p.Tokens-1, cmp.Or(p.LastMessageEnd, p.Tokens))
		count := func(places []Place) (all, lasting int) {
			for _, place := range places {
				if place.At != end {
					if all++; place.Lasting {
						lasting++
					}
				}
			}
			return all, lasting
		}
		_, wanted := count(Places(p))
		p.Most = rapid.IntRange(1, 8).Draw(t, "most")
		got := Places(p)
		if all, lasting := count(got); all > p.Most || lasting != min(wanted, p.Most) {
			t.Fatalf("got %v, and %d lasting places without the limit", got, wanted)
		}
		nearEnd := slices.ContainsFunc(got, func(place Place) bool { return end-MinGap < place.At && place.At <= end })
		if !nearEnd && end >= p.Resumed+MinGap {
			t.Fatalf("%v has no place at the end, %d", got, end)
		}
	})
}

// grow thins after each turn of a conversation, and returns the snapshots that are left.
func grow(turns []int, latest int, size int64) (kept []int, end int) {
	for _, turn := range turns {
		end += turn
		kept = append(kept, end)
		drop := superfluous(kept, end, latest, size)
		kept = slices.DeleteFunc(kept, func(at int) bool { return slices.Contains(drop, at) })
	}
	return kept, end
}

func TestAConversationKeepsFewerSnapshotsIfTheyAreLarge(t *testing.T) {
	for _, c := range []struct {
		size         int64
		latest, want int
	}{
		{1 << 20, keepLatest, 14}, {qwenState, keepLatest, 14}, {gemmaState, keepLatest, 9},
		{1 << 20, 24, 26}, {qwenState, 24, 23}, {gemmaState, 24, 9},
	} {
		if kept, _ := grow(slices.Repeat([]int{300}, 40), c.latest, c.size); len(kept) != c.want {
			t.Errorf("%+v: kept %d, at %v", c, len(kept), kept)
		}
	}
}

func TestThinningBoundsWhatAForkComputesAgain(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		turns := rapid.SliceOfN(rapid.IntRange(MinGap, 5000), 2, 100).Draw(t, "turns")
		mib := rapid.IntRange(0, 2048).Draw(t, "MiB")
		kept, end := grow(turns, keepLatest, int64(mib)<<20)
		if last := kept[len(kept)-2:]; !slices.Equal(last, []int{end - turns[len(turns)-1], end}) {
			t.Fatalf("%v lacks one of the last two turns", kept)
		}
		fork := 0
		for _, turn := range turns {
			fork += turn
			i, _ := slices.BinarySearch(kept, fork+1)
			if again := fork - kept[i-1]; again > max((end-fork)/2, 4*mib) {
				t.Fatalf("a fork at %d computes %d tokens again: %v", fork, again, kept)
			}
		}
	})
}

func TestThinningTakesTheSizeFromTheStore(t *testing.T) {
	store, err := cache.Open(cache.Options{Dir: t.TempDir(), MaxSize: 256 << 20})
	if err != nil {
		t.Fatal(err)
	}
	defer store.Close()
	// At 2 MiB, a snapshot that spares no more than 8 tokens is not worth keeping.
	state, c := make([]byte, 2<<20), cache.Chain{}
	for range 9 {
		c.Tokens = append(c.Tokens, 1, 2, 3, 4)
		if err := Save(t.Context(), store, c, false, int64(len(state)), bytes.NewReader(state)); err != nil {
			t.Fatal(err)
		}
	}
	if err := ThinAllBut(t.Context(), store, c, 2); err != nil {
		t.Fatal(err)
	}
	if got, want := store.Snapshots(turns(c)), []int{4, 8, 16, 24, 32, 36}; !slices.Equal(got, want) {
		t.Errorf("kept %v, want %v", got, want)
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
