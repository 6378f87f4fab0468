package cache

import (
	"bytes"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"

	bolt "go.etcd.io/bbolt"
)

func TestTreeFindsWhatBboltsCursorFinds(t *testing.T) {
	random := rand.New(rand.NewPCG(5, 5))
	randomKey := func() []byte { return bytes.Repeat(key64(random.Uint64N(3000)), 1+random.IntN(30)) }
	db, err := bolt.Open(filepath.Join(memoryDir(t), "tree.db"), 0o600, nil)
	must(t, err)
	defer db.Close()
	for round := range 16 { // from an inline bucket to four levels, and down again
		must(t, db.Update(func(tx *bolt.Tx) error {
			b, err := tx.CreateBucketIfNotExists(keyData)
			for i := 0; i < 1<<min(round, 12)-1 && err == nil; i++ {
				if k, _ := b.Cursor().Seek(randomKey()); round > 13 && k != nil {
					err = b.Delete(k)
				} else {
					err = b.Put(randomKey(), key64(uint64(i)))
				}
			}
			return err
		}))
		must(t, checkPagesOf(db.Path()))
		must(t, db.View(func(tx *bolt.Tx) error {
			ours, cursor := rootTree(tx).bucket(keyData), tx.Bucket(keyData).Cursor()
			for range 2000 {
				key := randomKey()
				from, value := cursor.Seek(key)
				before, _ := cursor.Prev()
				if from == nil {
					before, _ = cursor.Last()
				}
				gotFrom, gotValue := ours.from(key)
				if gotBefore, _ := ours.before(key); !bytes.Equal(gotFrom, from) || !bytes.Equal(gotValue, value) || !bytes.Equal(gotBefore, before) {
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
	return checkPages(ctx, f)
}

func TestCycleAmongPagesIsAMiss(t *testing.T) {
	s := open(t, Options{})
	p := newPrompt(1, 800, 10).save(t, s)
	must(t, s.db.view(func(h *handle, tx *bolt.Tx) (err error) {
		nodes := rootTree(tx).bucket(bucketNodes)
		for i := 0; i < nodes.top.count() && err == nil; i++ {
			_, err = h.file.WriteAt(nodes.top[:8], nodes.offset(nodes.top.element(i)[8:]))
		}
		return err
	}))
	if checkPagesOf(kvPath(s)) == nil {
		t.Error("the check passes a page that is its own child")
	}
	p.expect(t, s, 0)
	p.save(t, s).expect(t, s, 800)
}
