package cache

import (
	"archive/zip"
	"flag"
	"fmt"
	"os"
	"testing"
	"time"
)

var writeFixture = flag.Bool("write-fixture", false, "write testdata/formatN.zip for this format, if there is none")

func fixturePath(version int) string { return fmt.Sprintf("testdata/format%d.zip", version) }

// What every fixture holds. Add to it only with a new format.
func fixturePrompts() (chain, branch, snapshot prompt) {
	chain, snapshot = newPrompt(1, 22, 400), newPrompt(2, 10, 300).of("team-a")
	snapshot.Namespace.Salt = "salt"
	return chain, chain.cut(9, 5, 6, 7, 8), snapshot
}

func generateFixture(t *testing.T) {
	s := open(t, Options{MaxSize: MinSize})
	chain, branch, snapshot := fixturePrompts()
	chain.save(t, s)
	branch.save(t, s)
	snapshot.snapshot(t, s)
	s.History().Record(&Serving{Backend: "a", Run: "1", Note: []byte("n"), At: time.Unix(1e9, 0), Cuts: cutsOf("sys", "q")})
	s.History().SetNote("note", []byte("value"))
	must(t, s.Close())
	f, err := os.OpenFile(fixturePath(formatVersion), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o644)
	must(t, err)
	defer f.Close()
	archive := zip.NewWriter(f)
	must(t, archive.AddFS(os.DirFS(s.Dir())))
	must(t, archive.Close())
}

func TestStoreOfEveryReleasedFormatOpensWhole(t *testing.T) {
	if *writeFixture {
		generateFixture(t)
	}
	for version := 1; version <= formatVersion; version++ {
		archive, err := zip.OpenReader(fixturePath(version))
		must(t, err)
		dir := t.TempDir()
		must(t, os.CopyFS(dir, archive))
		must(t, archive.Close())
		s := open(t, Options{Dir: dir})
		chain, branch, snapshot := fixturePrompts()
		chain.expect(t, s, 22)
		branch.expect(t, s, 13)
		snapshot.expectSnapshot(t, s, 10)
		if v, err := s.Verify(ctx); err != nil || v != (Verdict{Checked: 9, Bytes: 13_800}) {
			t.Errorf("format %d: %+v, %v", version, v, err)
		}
		last := s.History().Last(cutsOf("sys", "q"))
		if len(last) != 2 || last[1].Run != "1" || string(last[1].Note) != "n" || string(s.History().Note("note")) != "value" {
			t.Errorf("format %d: the history has %v and %v", version, last, s.History().NoteKeys())
		}
		if len(s.Namespaces("model")) != 2 || len(s.Recent(chain.Namespace, 9)) != 2 {
			t.Errorf("format %d has lost its latest chains", version)
		}
		chain.cut(22, 1, 2, 3).save(t, s).expect(t, s, 25)
		checkWhole(t, s)
	}
}
