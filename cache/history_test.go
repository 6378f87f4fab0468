package cache

import (
	"iter"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"
)

func hashesOf(parts ...string) []PrefixHash {
	c := NewPrefixHasher("model")
	for _, part := range parts {
		c.Text(part)
		c.EndPart()
	}
	return c.Hashes()
}

func newRecord(backend string, parts ...string) *PrefixRecord {
	return &PrefixRecord{Backend: backend, Run: "1", At: time.Now(), Hashes: hashesOf(parts...)}
}

func lastBackends(s *Store, parts ...string) (backends string) {
	for _, last := range s.History().Last(hashesOf(parts...)) {
		backends += last.Backend
	}
	return backends
}

func TestPrefixHashesAreSharedUpToAnEdit(t *testing.T) {
	text := strings.Repeat("x", 5000)
	a, b := hashesOf("system", text), hashesOf("system", text[:3000]+"y"+text[3001:])
	if n := SharedHashes(a, b); PrefixBytes(a[:n]) != 6+2048 || PrefixBytes(a) != 5006 {
		t.Errorf("shared %d hashes of %v", n, a)
	}
	if NewPrefixHasher("a", "b").EndPart() == NewPrefixHasher("ab", "").EndPart() {
		t.Error("different seeds give one hash")
	}
}

func TestHistoryKnowsWhereEachPrefixWasServedLast(t *testing.T) {
	s := open(t, Options{})
	volatile := newRecord("c", "secret")
	volatile.Volatile = true
	for _, record := range []*PrefixRecord{newRecord("a", "sys", "q"), newRecord("a", "sys", "q", "r"), newRecord("b", "sys", "other"), volatile} {
		s.History().Record(record)
	}
	if got := lastBackends(s, "secret"); got != "c" {
		t.Errorf("the volatile record was served on %q", got)
	}
	s = reopen(t, s)
	if got := lastBackends(s, "sys", "q", "r", "s") + lastBackends(s, "secret"); got != "baa" {
		t.Errorf("served on %q", got)
	}
	if n, _ := s.History().Deepest("b", hashesOf("sys", "q"), func(*PrefixRecord) bool { return true }); n != 1 {
		t.Errorf("b holds %d hashes", n)
	}
	if latest := s.History().Latest(9); len(latest) != 2 || !slices.Equal(latest[0].Hashes, hashesOf("sys", "other")) {
		t.Errorf("latest: %v", latest)
	}
}

func TestNotesSurviveARestartAndDamageToTheKVFile(t *testing.T) {
	s := open(t, Options{})
	s.History().Notes("test").SetNote("kept", []byte("1"))
	s.History().Notes("test").SetNote("deleted", []byte("2"))
	committed := make(chan struct{})
	s.History().AfterCommit(func() { close(committed) })
	<-committed
	if !strings.Contains(string(readFile(t, filepath.Join(s.Dir(), "history.db"))), "deleted") {
		t.Error("AfterCommit came before the commit")
	}
	s.History().Notes("test").SetNote("deleted", nil)
	if keys := noteNames(s.History().Notes("test").All()); slices.Contains(keys, "deleted") {
		t.Errorf("notes: %v", keys)
	}
	must(t, s.Close())
	must(t, os.Truncate(kvPath(s), 100))
	h := open(t, s.opts).History().Notes("test")
	if string(h.Note("kept")) != "1" || h.Note("deleted") != nil {
		t.Errorf("notes: %v", noteNames(h.All()))
	}
}

func TestPrefixRecordsExpireWithTheStoresMaxAge(t *testing.T) {
	s, old := open(t, Options{MaxAge: time.Hour}), newRecord("a", "old")
	old.At = old.At.Add(-2 * time.Hour)
	s.History().Record(old)
	s.History().Record(newRecord("b", "new"))
	if got := lastBackends(s, "old") + lastBackends(s, "new"); got != "b" {
		t.Errorf("served on %q", got)
	}
}

func noteNames(notes iter.Seq2[string, []byte]) []string {
	return slices.Sorted(maps.Keys(maps.Collect(notes)))
}
