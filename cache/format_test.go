package cache

import (
	"archive/zip"
	"bytes"
	"flag"
	"fmt"
	"io/fs"
	"os"
	"path"
	"slices"
	"testing"
	"testing/fstest"
	"time"

	"rekindle/cache/internal/boltfile"
)

var writeFixture = flag.Bool("write-fixture", false, "write the fixture of the test that is run, if this format has none")

func fixturePath(version int) string { return fmt.Sprintf("testdata/format%d.zip", version) }

// What every fixture holds. Add to it only with a new format.
func fixturePrompts() (chain, branch, snapshot prompt) {
	chain, snapshot = newPrompt(1, 22, 400), newPrompt(2, 10, 300).of("team-a")
	snapshot.Namespace.Salt = "salt"
	return chain, chain.cut(9, 5, 6, 7, 8), snapshot
}

func fillFixture(t *testing.T, s *Store) {
	chain, branch, snapshot := fixturePrompts()
	chain.save(t, s)
	branch.save(t, s)
	snapshot.snapshot(t, s)
	s.History().Record(&PrefixRecord{Backend: "a", Run: "1", Note: []byte("n"), At: time.Unix(1e9, 0), Hashes: hashesOf("sys", "q")})
	s.History().Notes("note").SetNote("", []byte("value"))
}

func expectFixture(t *testing.T, s *Store) {
	t.Helper()
	chain, branch, snapshot := fixturePrompts()
	chain.expect(t, s, 22)
	branch.expect(t, s, 13)
	snapshot.expectSnapshot(t, s, 10)
	if last := s.History().Last(hashesOf("sys", "q")); len(last) != 2 || last[1].Run != "1" || string(last[1].Note) != "n" {
		t.Errorf("the history has %v", last)
	}
}

func writeZip(t *testing.T, name string, files fs.FS) {
	f, err := os.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o644)
	must(t, err)
	defer f.Close()
	archive := zip.NewWriter(f)
	must(t, archive.AddFS(files))
	must(t, archive.Close())
}

func TestStoreOfEveryReleasedFormatOpensWhole(t *testing.T) {
	if *writeFixture {
		s := open(t, Options{MaxSize: MinSize})
		fillFixture(t, s)
		must(t, s.Close())
		writeZip(t, fixturePath(boltfile.FormatVersion), os.DirFS(s.Dir()))
	}
	for version := 1; version <= boltfile.FormatVersion; version++ {
		archive, err := zip.OpenReader(fixturePath(version))
		must(t, err)
		dir := t.TempDir()
		must(t, os.CopyFS(dir, archive))
		must(t, archive.Close())
		s := open(t, Options{Dir: dir})
		expectFixture(t, s)
		if v, err := s.Verify(ctx); err != nil || v != (Verdict{Checked: 9, Bytes: 13_800}) {
			t.Errorf("format %d: %+v, %v", version, v, err)
		}
		if note := s.History().Notes("note").Note(""); string(note) != "value" {
			t.Errorf("format %d has the note %q", version, note)
		}
		chain, _, _ := fixturePrompts()
		if len(s.Namespaces("model")) != 2 || len(s.Recent(chain.Namespace, 9)) != 2 {
			t.Errorf("format %d has lost its latest chains", version)
		}
		chain.cut(22, 1, 2, 3).save(t, s).expect(t, s, 25)
		checkWhole(t, s)
	}
}

func TestBucketOfEveryReleasedPackFormatIsRestoredFrom(t *testing.T) {
	if *writeFixture {
		b, files := newBucket(t), fstest.MapFS{}
		b.seed(t, func(s *Store) { fillFixture(t, s) })
		for name, size := range b.objects(t, "") {
			files[name] = &fstest.MapFile{Data: make([]byte, size)}
			must(t, b.Get(ctx, name, 0, files[name].Data))
		}
		writeZip(t, "testdata/packs-"+path.Clean(packFolder)+".zip", files)
	}
	for _, format := range slices.Compact([]string{"v1", path.Clean(packFolder)}) {
		archive, err := zip.OpenReader("testdata/packs-" + format + ".zip")
		must(t, err)
		b := newBucket(t)
		for _, file := range archive.File {
			if !file.FileInfo().IsDir() {
				data, err := fs.ReadFile(archive, file.Name)
				must(t, err)
				must(t, b.Put(ctx, file.Name, int64(len(data)), bytes.NewReader(data)))
			}
		}
		must(t, archive.Close())
		expectFixture(t, b.join(t, func(o *SharedOptions) { o.MaxAge = 100 * 365 * 24 * time.Hour }))
	}
}
