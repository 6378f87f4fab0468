package cache

import (
	"bytes"
	"context"
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"rekindle/cache/internal/boltfile"
	"rekindle/cache/internal/budget"

	bolt "go.etcd.io/bbolt"
)

func TestSecondOpenOfADirectoryIsRefused(t *testing.T) {
	s := open(t, Options{})
	if _, err := Open(s.opts); !errors.Is(err, ErrLocked) || !strings.Contains(err.Error(), s.Dir()) {
		t.Fatalf("second Open: %v", err)
	}
	reopen(t, s)
}

func TestNewStoreIsSmallWhateverItsLimit(t *testing.T) {
	s := open(t, Options{MaxSize: 1 << 42})
	newPrompt(1, 8, 1000).save(t, s).expect(t, s, 8)
	if size := s.Counters().Bytes; size > 200_000 {
		t.Errorf("the store has %d bytes", size)
	}
}

func TestFilesArePrivate(t *testing.T) {
	s := open(t, Options{Dir: filepath.Join(t.TempDir(), "new")})
	must(t, s.Compact(ctx))
	for name, want := range map[string]os.FileMode{".": 0o700, "kv.db": 0o600, "history.db": 0o600} {
		info, err := os.Stat(filepath.Join(s.Dir(), name))
		must(t, err)
		if info.Mode().Perm() != want {
			t.Errorf("%s has mode %v", name, info.Mode())
		}
	}
}

func TestNewerFormatIsRefusedAndKept(t *testing.T) {
	s := open(t, Options{})
	must(t, s.Close())
	db, err := bolt.Open(kvPath(s), 0o600, nil)
	must(t, err)
	must(t, db.Update(func(tx *bolt.Tx) error {
		return tx.Bucket([]byte("meta")).Put([]byte("format"), boltfile.Seal(boltfile.Key(boltfile.FormatVersion+1)))
	}))
	must(t, db.Close())
	before := readFile(t, kvPath(s))
	for range 2 { // the first refusal must release the lock
		if _, err := Open(s.opts); !errors.Is(err, boltfile.ErrNewerFormat) {
			t.Fatalf("Open: %v", err)
		}
	}
	if !bytes.Equal(before, readFile(t, kvPath(s))) {
		t.Error("the file was changed")
	}
}

func readFile(t testing.TB, path string) []byte {
	data, err := os.ReadFile(path)
	must(t, err)
	return data
}

func TestFlippedBitEndsTheMatchAndIsSavedAgain(t *testing.T) {
	var log bytes.Buffer
	s := open(t, Options{Log: slog.New(slog.NewTextHandler(&log, nil))})
	p, q := newPrompt(1, 16, 5000).save(t, s), newPrompt(2, 6, 5000).snapshot(t, s)
	flipIn(t, kvPath(s), p.kv(9, 10))
	flipIn(t, kvPath(s), q.kv(5, 6))
	p.expect(t, s, 8)
	p.expect(t, s, 8)
	q.expectSnapshot(t, s, 0)
	p.save(t, s).expect(t, s, 16)
	q.snapshot(t, s).expectSnapshot(t, s, 6)
	if failures := s.Counters().Errors; failures != 2 || strings.Count(log.String(), "\n") != 1 {
		t.Errorf("counted %d errors and logged:\n%s", failures, &log)
	}
	checkWhole(t, s)
}

func TestDamagedFileIsBegunAgain(t *testing.T) {
	for name, damage := range map[string]func(path string) error{
		"truncated": func(path string) error { return os.Truncate(path, 20_000) },
		"one byte":  func(path string) error { return os.Truncate(path, 1) },
		"garbage":   func(path string) error { return os.WriteFile(path, newPrompt(9, 1, 1<<20).kv(0, 1), 0o600) },
	} {
		for _, when := range []string{"closed", "open"} {
			t.Run(name+" while "+when, func(t *testing.T) {
				s := open(t, Options{})
				p := newPrompt(1, 16, 5000).save(t, s)
				if when == "closed" {
					must(t, s.Close())
				}
				must(t, damage(kvPath(s)))
				if when == "closed" {
					s = open(t, s.opts)
				}
				p.expect(t, s, 0)
				p.save(t, s).expect(t, s, 16)
				if s.Counters().Errors == 0 || s.blocks.File.Replaced.Load() != 1 {
					t.Errorf("%+v", s.Counters())
				}
			})
		}
	}
}

func TestDirectoryDeletedWhileRunningIsMadeAgain(t *testing.T) {
	s := open(t, Options{})
	p := newPrompt(1, 8, 5000).save(t, s)
	s.History().Notes("test").SetNote("kept", []byte("yes"))
	must(t, os.RemoveAll(s.Dir()))
	p.restore(t, s)
	p.save(t, s)
	if _, err := Open(s.opts); !errors.Is(err, ErrLocked) {
		t.Errorf("a second Open of the new directory: %v", err)
	}
	s = reopen(t, s)
	p.expect(t, s, 8)
	if string(s.History().Notes("test").Note("kept")) != "yes" {
		t.Error("the note was lost")
	}
}

func TestFullQueueDropsAndCountsAndCloseFinishesTheRest(t *testing.T) {
	s, release, started := open(t, Options{}), make(chan struct{}), make(chan struct{})
	ran := 0
	job := func(context.Context) error { ran++; return nil }
	s.Enqueue(1, func(context.Context) error {
		close(started)
		<-release
		return errors.New("the engine went away")
	})
	<-started
	if s.Enqueue(256<<20, job) {
		t.Error("the queue took more than its bytes")
	}
	for range budget.MaxQueuedSaves + 3 {
		s.Enqueue(1, job)
	}
	if c := s.Counters(); c.PendingSaves != budget.MaxQueuedSaves+1 || c.SavesDropped != 4 {
		t.Errorf("while full: %+v", c)
	}
	close(release)
	must(t, s.Close())
	if c := s.Counters(); s.Enqueue(1, job) || ran != budget.MaxQueuedSaves || c.PendingSaves != 0 || c.SavesDropped != 5 || c.Errors != 1 {
		t.Errorf("ran %d: %+v", ran, c)
	}
}
