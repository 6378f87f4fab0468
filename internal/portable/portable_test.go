package portable

import (
	"errors"
	"io"
	"os"
	"path/filepath"
	"testing"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestADirectoryHasOneHolderAtATime(t *testing.T) {
	dir := t.TempDir()
	lock, err := LockDir(dir)
	must(t, err)
	if _, err := LockDir(dir); !errors.Is(err, ErrLocked) {
		t.Errorf("a second lock gave %v", err)
	}
	must(t, lock.Close())
	lock, err = LockDir(dir)
	must(t, err)
	must(t, lock.Close())
}

func TestOpenFilesCanBeReplacedAndRemoved(t *testing.T) {
	dir := t.TempDir()
	path := filepath.Join(dir, "file")
	must(t, os.WriteFile(path, []byte("old"), 0o600))
	before := FileVersion(path)
	old, err := OpenFile(path, os.O_RDWR, 0)
	must(t, err)
	defer old.Close()
	fresh, err := CreateTemp(dir, "*")
	must(t, err)
	defer fresh.Close()
	_, err = fresh.WriteString("new")
	must(t, err)

	must(t, Rename(fresh.Name(), path))
	if text, err := io.ReadAll(old); string(text) != "old" {
		t.Errorf("the replaced file reads %q, %v", text, err)
	}
	if now := FileVersion(path); now == "" || now == before {
		t.Errorf("the version went from %q to %q", before, now)
	}
	must(t, Remove(path))
	if left, err := os.ReadDir(dir); err != nil || len(left) > 0 {
		t.Errorf("left: %v, %v", left, err)
	}
}
