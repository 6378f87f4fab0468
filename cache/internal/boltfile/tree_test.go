package boltfile

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"

	bolt "go.etcd.io/bbolt"
)

func TestTreeFindsWhatBboltsCursorFinds(t *testing.T) {
	random := rand.New(rand.NewPCG(5, 5))
	randomKey := func() []byte { return bytes.Repeat(Key(random.Uint64N(3000)), 1+random.IntN(30)) }
	db, err := bolt.Open(filepath.Join(t.TempDir(), "tree.db"), 0o600, &bolt.Options{NoSync: true, PageSize: PageBytes})
	must(t, err)
	defer db.Close()
	for round := range 16 { // from an inline bucket to four levels, and down again
		must(t, db.Update(func(tx *bolt.Tx) error {
			b, err := tx.CreateBucketIfNotExists(keyData)
			for i := 0; i < 1<<min(round, 12)-1 && err == nil; i++ {
				if k, _ := b.Cursor().Seek(randomKey()); round > 13 && k != nil {
					err = b.Delete(k)
				} else {
					err = b.Put(randomKey(), Key(uint64(i)))
				}
			}
			return err
		}))
		must(t, checkPagesOf(db.Path()))
		must(t, db.View(func(tx *bolt.Tx) error {
			ours, cursor := Tx{Tx: tx}.Tree(keyData), tx.Bucket(keyData).Cursor()
			for range 2000 {
				key := randomKey()
				from, value := cursor.Seek(key)
				before, _ := cursor.Prev()
				if from == nil {
					before, _ = cursor.Last()
				}
				gotFrom, gotValue := ours.From(key)
				if gotBefore, _ := ours.Before(key); !bytes.Equal(gotFrom, from) || !bytes.Equal(gotValue, value) || !bytes.Equal(gotBefore, before) {
					t.Fatalf("round %d: around %x found %x and %x, want %x and %x", round, key, gotBefore, gotFrom, before, from)
				}
			}
			return nil
		}))
	}
}

func checkPagesOf(path string) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	return checkPages(context.Background(), f)
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestCycleAmongPagesIsFoundByTheCheckAndByAReader(t *testing.T) {
	f, err := Open(Options{Path: filepath.Join(t.TempDir(), "test.db"), MaxSize: 1 << 20, Buckets: [][]byte{keyData}, Failed: func(string, error) {}})
	must(t, err)
	defer f.Close()
	h, err := f.Writable(context.Background())
	must(t, err)
	must(t, h.Update(func(tx Tx) (err error) {
		for i := range uint64(1000) {
			err = errors.Join(err, tx.Bucket(keyData).Put(Key(i), Key(i)))
		}
		return err
	}))
	must(t, f.View(func(tx Tx) (err error) {
		tree := tx.Tree(keyData)
		for i := 0; i < tree.top.count() && err == nil; i++ {
			_, err = tx.file.WriteAt(tree.top[:8], tree.offset(tree.top.element(i)[8:]))
		}
		return err
	}))
	if err := checkPagesOf(f.Path); !errors.Is(err, ErrDamaged) {
		t.Errorf("the check of a page that is its own child gave %v", err)
	}
	err = f.View(func(tx Tx) error { tx.Tree(keyData).Get(Key(7)); return nil })
	if !errors.Is(err, ErrUnavailable) || f.Replaced.Load() != 1 {
		t.Errorf("the read gave %v, and %d files were replaced", err, f.Replaced.Load())
	}
}
