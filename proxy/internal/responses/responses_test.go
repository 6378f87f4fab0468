package responses

import (
	"crypto/rand"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"time"
)

func put(t *testing.T, s *Store, tenant string, ids ...string) {
	t.Helper()
	for _, id := range ids {
		if err := s.Put(tenant, id, record(id)); err != nil {
			t.Fatal(err)
		}
	}
}

func record(id string) Record {
	return Record{Backend: "http://engine", Input: []byte(`[{"content":"é"}]`), Response: []byte(`{"id":"` + id + `"}`)}
}

// has gives those of the ids, one letter each, that the tenant finds.
func has(t *testing.T, s *Store, tenant, ids string) (found string) {
	t.Helper()
	for id := range strings.SplitSeq(ids, "") {
		if r, ok := s.Get(tenant, id); ok {
			if found += id; !reflect.DeepEqual(r, record(id)) {
				t.Errorf("%s came back as %s", id, r)
			}
		}
	}
	return found
}

func TestATenantsLeastRecentlyUsedMakeRoomAndNobodyElses(t *testing.T) {
	dir := t.TempDir()
	s := Open(dir, 3*diskBlock, 0)
	put(t, s, "quiet", "q")
	put(t, s, "../busy", "a", "b", "c")
	has(t, s, "../busy", "a")
	put(t, s, "../busy", "d")
	for _, s := range []*Store{s, Open(dir, 3*diskBlock, 0)} {
		if busy, quiet := has(t, s, "../busy", "abcdq"), has(t, s, "quiet", "abcdq"); busy != "acd" || quiet != "q" {
			t.Errorf("the tenants have %q and %q", busy, quiet)
		}
	}
	if files, _ := filepath.Glob(dir + "/*/*"); len(files) != 4 {
		t.Errorf("the files are %v", files)
	}
}

func TestWhatCannotBeKeptCostsNoOtherRecord(t *testing.T) {
	s := Open(t.TempDir(), diskBlock, 0)
	put(t, s, "one", "a")
	large := record("b")
	for range 1000 {
		large.Input = append(large.Input, rand.Text()...)
	}
	if s.Put("one", "b", large) == nil || s.Put("other", "a", record("x")) == nil || s.Delete("other", "a") != nil || has(t, s, "one", "ab") != "a" {
		t.Error("a record that is too large, or another tenant's call, took effect")
	}
}

func TestADamagedRecordIsAMissingOne(t *testing.T) {
	dir := t.TempDir()
	s := Open(dir, diskBlock, 0)
	put(t, s, "", "a")
	path := filepath.Join(dir, digest(""), digest("a"))
	whole, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	missed := 0
	for at := range whole {
		flipped := append([]byte{}, whole...)
		flipped[at] ^= 1
		for _, damaged := range [][]byte{flipped, whole[:at]} {
			if err := os.WriteFile(path, damaged, 0o600); err != nil {
				t.Fatal(err)
			}
			missed += 1 - len(has(t, s, "", "a"))
		}
	}
	if missed < 2*len(whole)-4 { // a few bits of the frame's header change nothing
		t.Errorf("%d of %d damaged files were missed", missed, 2*len(whole))
	}
}

func TestRecordsGoByAgeByDeletionAndByPurge(t *testing.T) {
	dir := t.TempDir()
	s := Open(dir, 1<<20, time.Hour)
	put(t, s, "one", "a", "b")
	put(t, s, "two", "c")
	put(t, s, "three", "d")
	for _, step := range []struct {
		do   func() error
		left int
	}{
		{func() error { return s.Expire(time.Now().Add(time.Minute)) }, 4},
		{func() error { return s.Delete("one", "a") }, 3},
		{func() error { return s.Purge("two") }, 2},
		{func() error { return s.Expire(time.Now().Add(2 * time.Hour)) }, 0},
	} {
		err := step.do()
		if files, _ := filepath.Glob(dir + "/*/*"); err != nil || len(files) != step.left {
			t.Errorf("%v: %d files are left, want %d", err, len(files), step.left)
		}
	}
}
