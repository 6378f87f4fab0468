package boltfile

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"runtime/debug"
	"testing"

	bolt "go.etcd.io/bbolt"
)

// filledFile has this many blobs, and a small record for each.
func filledFile(t testing.TB, blobs, blobBytes int) string {
	records, data := []byte("records"), make([]byte, blobBytes)
	f, err := Open(Options{Path: filepath.Join(t.TempDir(), "test.db"), MaxSize: 4 << 30, Buckets: [][]byte{keyData, records}, Failed: func(string, error) {}})
	must(t, err)
	defer f.Close()
	h, err := f.Writable(context.Background())
	must(t, err)
	for first := 0; first < blobs; first += 100 {
		must(t, h.Update(func(tx Tx) (err error) {
			for i := first; i < first+100; i++ {
				err = errors.Join(err, PutBlob(tx.Bucket(keyData), Key(uint64(i)), data), tx.Bucket(records).Put(Key(uint64(i)), make([]byte, 350)))
			}
			return err
		}))
	}
	return f.Path
}

func bboltCheck(path string) error {
	db, err := bolt.Open(path, 0o600, &bolt.Options{ReadOnly: true})
	if err != nil {
		return err
	}
	defer db.Close()
	return db.View(func(tx *bolt.Tx) (first error) {
		for err := range tx.Check() {
			first = cmp.Or(first, err)
		}
		return first
	})
}

// If this fails, bbolt has learnt to survive a cycle, and checkPages has lost one of its reasons.
func TestACycleThatCheckPagesReportsKillsBboltsOwnCheck(t *testing.T) {
	const pathVariable = "REKINDLE_TEST_CYCLE"
	if path := os.Getenv(pathVariable); path != "" {
		debug.SetMaxStack(1 << 20) // so that it dies soon
		t.Log(bboltCheck(path))
		return
	}
	path := filledFile(t, 100, 10)
	f, err := Open(Options{Path: path, MaxSize: 1 << 30, Failed: func(string, error) {}})
	must(t, err)
	must(t, f.View(func(tx Tx) error {
		tree := tx.Tree([]byte("records"))
		_, err := tx.file.WriteAt(tree.top[:8], tree.offset(tree.top.element(0)[8:]))
		return err
	}))
	must(t, f.Close())
	if err := checkPagesOf(path); !errors.Is(err, ErrDamaged) {
		t.Errorf("checkPages gave %v", err)
	}
	child := exec.Command(os.Args[0], "-test.run=^"+t.Name()+"$", "-test.v")
	child.Env = append(os.Environ(), pathVariable+"="+path)
	out, _ := child.CombinedOutput()
	if !bytes.Contains(out, []byte("stack overflow")) {
		t.Errorf("Tx.Check gave %.500s", out)
	}
}
