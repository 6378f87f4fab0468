package cache

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"strings"
	"testing"
	"time"
)

// known is a model whose engine computes a probe that is so far from the usual one.
func known(off float32, traits ...string) Model {
	m := Model{
		Engine: "engine", Label: "a model", Known: true, Traits: map[string]string{"weights": "#1", "KV type": "f16"}, Tokenizer: "t", Lineage: "l",
		Probe: Probe{{Within: 0.1, Values: []float32{1, off}}}, Fingerprints: []string{fmt.Sprint("exact", off, traits)},
	}
	for i := 0; i < len(traits); i += 2 {
		m.Traits[traits[i]] = traits[i+1]
	}
	return m
}

func (p prompt) under(fingerprint string) prompt {
	p.Namespace.Fingerprint = fingerprint
	return p
}

func TestAModelKeepsItsFingerprintWithinRoundingOfItsFirstProbe(t *testing.T) {
	s := open(t, Options{})
	first := s.NoteModel("a", "1", known(0)).Fingerprint()
	if stranger := open(t, Options{}).NoteModel("b", "1", known(0.05)).Fingerprint(); stranger != first || first != "fc75c25eeba96d554e0283642a8a4f8c" {
		t.Errorf("two stores name one model %s and %s", first, stranger)
	}
	hidden := known(0)
	hidden.Known = false
	for name, c := range map[string]struct {
		m    Model
		same bool
	}{
		"rounding":       {known(0.08), true},
		"two such steps": {known(0.16), false},
		"another trait":  {known(0, "rope", "1"), false},
		"hidden files":   {hidden, false},
	} {
		s.NoteModel("a", "2", known(0.08))
		s = reopen(t, s)
		if got := s.NoteModel("a", "3", c.m); (got.Fingerprint() == first) != c.same {
			t.Errorf("%s: its fingerprint is %s, and was %s", name, got.Fingerprint(), first)
		}
	}
	s.NoteModel("a", "4", known(0.16))
	if got := s.NoteModel("a", "5", known(0.08)).Fingerprint(); got != first {
		t.Errorf("a probe that is near two has left its KV for %s", got)
	}
}

func TestAnAliasIsKeptForAsLongAsItHasKV(t *testing.T) {
	s := open(t, Options{})
	newPrompt(1, 8, 64).under("released").save(t, s)
	var m Model
	for _, exact := range []string{"released", "one split", "another split"} {
		m = known(0)
		m.Aliases = []Alias{{Fingerprint: exact, Variant: "split-12", Now: "split"}}
		s = reopen(t, s)
		m = s.NoteModel("a", exact, m)
	}
	if got := m.StoredUnder()[1:]; fmt.Sprint(got) != "[another split released]" || !s.Fits("released", m.Fingerprint()) {
		t.Errorf("its aliases are %q", got)
	}

	var foreign Model
	text, _ := json.Marshal(m)
	must(t, json.Unmarshal(text, &foreign))
	other := open(t, Options{})
	local, err := other.AddModel(foreign)
	must(t, err)
	ns, ok := foreign.Rename(Namespace{Fingerprint: "released", Salt: "s"}.WithVariant("split-12+turns"), local)
	if want := (Namespace{Fingerprint: other.NoteModel("b", "1", known(0.01)).Fingerprint(), Salt: "s"}).WithVariant("split+turns"); !ok || ns != want {
		t.Errorf("its KV would go to %+v, and an engine looks in %+v", ns, want)
	}
}

func TestAForeignModelCannotTakeTheFingerprintOfAnother(t *testing.T) {
	s := open(t, Options{})
	own := s.NoteModel("a", "1", known(0))
	for name, edit := range map[string]func(*Model){
		"other traits":  func(m *Model) { m.Traits["weights"] = "#2" },
		"another probe": func(m *Model) { m.Probe = Probe{{Within: 100, Values: []float32{0, 1}}} },
		"no probe":      func(m *Model) { m.Probe = nil },
		"not known":     func(m *Model) { m.Known = false },
	} {
		m := known(0)
		m.Fingerprints = own.Fingerprints
		edit(&m)
		if local, err := s.AddModel(m); local.Fingerprint() == own.Fingerprint() || err != nil && !errors.Is(err, ErrRefused) {
			t.Errorf("%s: it became %s, %v", name, local.Fingerprint(), err)
		}
	}
	for name, edit := range map[string]func(*Model){
		"no fingerprint":   func(m *Model) { m.Fingerprints = nil },
		"an escape":        func(m *Model) { m.Traits["KV type"] = "\x1b[2J" },
		"a missing part":   func(m *Model) { m.Aliases = []Alias{{Fingerprint: "f", Part: 1}} },
		"not a number":     func(m *Model) { m.Probe[0].Values[0] = float32(math.NaN()) },
		"too many numbers": func(m *Model) { m.Probe[0].Values = make([]float32, MaxModelBytes) },
	} {
		m := known(0)
		edit(&m)
		if _, err := s.AddModel(m); !errors.Is(err, ErrRefused) {
			t.Errorf("%s: got %v", name, err)
		}
	}
}

func TestAChangeIsToldInWordsOnce(t *testing.T) {
	var log bytes.Buffer
	s := open(t, Options{Log: slog.New(slog.NewTextHandler(&log, &slog.HandlerOptions{Level: slog.LevelWarn}))})
	before := s.NoteModel("a", "1", known(0))
	newPrompt(1, 8, 64).under(before.Fingerprint()).save(t, s)
	const want = "KV type f16 → q8_0, rope default → 2, other weights"
	var now Model
	for _, run := range []string{"2", "3"} {
		now = s.NoteModel("a", run, known(0, "KV type", "q8_0", "weights", "#2", "rope", "2"))
	}
	for _, got := range []string{s.LastChange(now), s.WhyUnused(before.Fingerprint()), s.Changes(before.Fingerprint(), now.Fingerprint())} {
		if got != want {
			t.Errorf("got %q", got)
		}
	}
	if earlier := s.EarlierModels(now); len(earlier) != 1 || !earlier[0].Fits(before) {
		t.Errorf("its earlier models are %+v", earlier)
	}
	s.NoteModel("a", "4", known(0, "rope", "3")) // though the last model has stored nothing
	s.NoteModel("b", "1", known(0))
	if s.LastChange(now) != "" || s.WhyUnused(before.Fingerprint()) != "" || len(s.EarlierModels(now)) > 0 {
		t.Error("a model that another backend has counts as lost")
	}
	must(t, s.Close())
	if strings.Count(log.String(), want) != 1 || !strings.Contains(log.String(), "rope default → 3") {
		t.Errorf("the log is %s", &log)
	}
}

func TestAModelThatOnlySharesTheTokenizerIsAnother(t *testing.T) {
	like := func(lineage string, values ...float32) Model {
		m := known(0, "weights", fmt.Sprint("#", lineage, values))
		m.Lineage, m.Likeness = lineage, Probe{{Within: 0.5, Values: values}}
		return m
	}
	m := like("l", 1, 0)
	if !m.SameModel(like("l", 1, 0.2)) || m.SameModel(like("l", 0, 1)) || m.SameModel(like("k", 1, 0)) || like("", 1, 0).SameModel(like("", 1, 0.1)) {
		t.Error("models are mixed up")
	}
}

func TestTheTableForgetsModelsWithoutKV(t *testing.T) {
	s := open(t, Options{})
	kept := s.NoteModel("a", "0", known(0)).Fingerprint()
	newPrompt(1, 8, 64).under(kept).save(t, s)
	for run := range 40 {
		s.NoteModel("a", fmt.Sprint(run+1), Model{Engine: "engine", Fingerprints: []string{fmt.Sprint(run)}})
	}
	s = reopen(t, s)
	if _, found := s.Model(kept); !found || len(s.Models()) > 12 {
		t.Errorf("it has %d models, and the one with KV: %t", len(s.Models()), found)
	}
}

func TestKVThatNoEngineHasMatchedForLongIsEvictedFirst(t *testing.T) {
	for after, want := range map[time.Duration][2]bool{time.Nanosecond: {true, false}, time.Hour: {false, true}} {
		s := open(t, Options{MaxSize: 16 << 20, Eviction: "lru"})
		s.NoteModel("a", "1", Model{Fingerprints: []string{"gone"}})
		s.NoteModel("a", "2", Model{Fingerprints: []string{"model"}})
		pinned := newPrompt(1, 8, 1<<10).under("gone").save(t, s)
		must(t, s.Pin(ctx, "pin", pinned.Chain))
		older, newer := newPrompt(2, 64, 80<<10).save(t, s), newPrompt(3, 64, 80<<10).under("gone").save(t, s)
		exclusively(t, s, func() { s.unmatchedAfter = after })
		must(t, s.budget.Upkeep(ctx))
		newPrompt(4, 64, 80<<10).save(t, s).expect(t, s, 64)
		pinned.expect(t, s, 8)
		if whole := [2]bool{older.restore(t, s) == 64, newer.restore(t, s) == 64}; whole != want {
			t.Errorf("unmatched after %v: the running model's older prompt and the other's newer one are whole: %v", after, whole)
		}
	}
}

func TestStoresShareKVOnlyWhereTheirProbesAreNear(t *testing.T) {
	b, p := newBucket(t), newPrompt(1, 64, 64)
	b.seed(t, func(s *Store) {
		p = p.under(s.NoteModel("a", "1", known(0)).Fingerprint()).save(t, s).snapshot(t, s)
	})
	for off, want := range map[float32]int{0.05: 64, 0.5: 0} {
		s := b.join(t, uploadAtClose)
		if got := s.NoteModel("b", "1", known(off)).Fingerprint(); got != p.Namespace.Fingerprint {
			t.Fatalf("it has the fingerprint %s", got)
		}
		p.expect(t, s, want)
		p.expectSnapshot(t, s, want)
	}
}
