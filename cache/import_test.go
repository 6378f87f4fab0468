package cache

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"
	"testing/iotest"
	"time"

	"github.com/cespare/xxhash/v2"

	"rekindle/cache/internal/archive"
	"rekindle/cache/internal/blocks"
	"rekindle/cache/internal/boltfile"
)

// largeExport takes several commits in a store of 32 MiB.
func largeExport(t testing.TB) (p prompt, file []byte) {
	s := open(t, Options{Dir: memoryDir(t)})
	p = newPrompt(1, 42, 250_000).save(t, s)
	p.cut(20).snapshot(t, s)
	p.pinned(t, s, "team")
	return p, exported(t, s, Selection{Pin: "team"})
}

func stagedIn(t testing.TB, s *Store) (payloads int) {
	must(t, s.blocks.File.View(func(tx boltfile.Tx) error { payloads = len(blocks.Staged(tx)); return nil }))
	return payloads
}

func wantEmpty(t testing.TB, s *Store) {
	t.Helper()
	holdings, err := s.List(ctx)
	if must(t, err); len(holdings)+len(s.Pins())+stagedIn(t, s) > 0 || s.Usage()[""].Bytes > 0 {
		t.Fatalf("the store has %+v, %d pins, %d staged payloads and the usage %v", holdings, len(s.Pins()), stagedIn(t, s), s.Usage())
	}
}

func TestAFileThatIsCutOrDamagedAnywhereIsRefused(t *testing.T) {
	_, _, file := goldenExport(t)
	s := open(t, Options{Dir: memoryDir(t)})
	try := func(file []byte, why string) {
		t.Helper()
		_, err := s.Import(ctx, bytes.NewReader(file), ImportOptions{})
		wantRefused(t, err, why)
	}
	try(nil, "empty")
	for at := 1; at < len(file); at++ {
		try(file[:at], "cut off")
		flipped := slices.Clone(file)
		if flipped[at] ^= 1 << (at % 8); at < len("rekindle-kv\n") {
			try(flipped, "no file of")
		} else {
			try(flipped, "damaged")
		}
	}
	try(slices.Concat(file, file), "goes on")
	newer := slices.Clone(file)
	newer[15]++
	try(reseal(newer), "upgrade rekindle")
	wantEmpty(t, s)
}

// reseal gives a file the checksums and the length that its header and manifest should have.
func reseal(file []byte) []byte {
	const end = archive.HeaderBytes
	if len(file) >= end {
		binary.BigEndian.PutUint64(file[end-16:], uint64(len(file)))
		binary.BigEndian.PutUint64(file[end-8:], xxhash.Sum64(file[:end-8]))
		if size := binary.BigEndian.Uint64(file[end-24:]); size >= 8 && size <= uint64(len(file)-end) {
			binary.BigEndian.PutUint64(file[end+size-8:], xxhash.Sum64(file[end:end+size-8]))
		}
	}
	return file
}

func FuzzImport(f *testing.F) {
	golden, err := os.ReadFile("testdata/export-v1.kv")
	must(f, err)
	f.Add(golden)
	s := open(f, Options{Dir: memoryDir(f)})
	f.Fuzz(func(t *testing.T, file []byte) {
		_, err := s.Import(ctx, bytes.NewReader(reseal(slices.Clone(file))), ImportOptions{})
		if err != nil {
			wantRefused(t, err, "")
			wantEmpty(t, s)
			return
		}
		if v, err := s.Verify(ctx); err != nil || v.Damaged > 0 || v.DamagedFiles > 0 {
			t.Fatalf("the import has damaged the store: %+v, %v", v, err)
		}
		must(t, s.Purge(ctx, nil))
	})
}

// then calls do when it is read, and has no bytes.
type then func()

func (do then) Read([]byte) (int, error) { do(); return 0, io.EOF }

func interrupted(file []byte, do func()) io.Reader {
	most := len(file) - 1000
	return io.MultiReader(bytes.NewReader(file[:most]), then(do), bytes.NewReader(file[most:]))
}

func TestAnImportThatFailsLateLeavesNothing(t *testing.T) {
	p, file := largeExport(t)
	s := open(t, Options{MaxSize: 32 << 20, Dir: memoryDir(t)})
	damaged, dropped := slices.Clone(file), errors.New("the connection dropped")
	damaged[len(file)-1] ^= 1
	for name, source := range map[string]io.Reader{
		"damage": interrupted(damaged, func() {
			if p.expect(t, s, 0); stagedIn(t, s) == 0 {
				t.Error("nothing has been written yet, so this test proves nothing")
			}
		}),
		"a dropped connection": io.MultiReader(bytes.NewReader(file[:len(file)-1]), iotest.ErrReader(dropped)),
		"a purge":              interrupted(file, func() { must(t, s.Purge(ctx, nil)) }),
		"a lowered quota":      interrupted(file, func() { s.SetQuotas(map[string]int64{"": 1 << 20}); must(t, s.budget.Upkeep(ctx)) }),
	} {
		if _, err := s.Import(ctx, source, ImportOptions{}); err == nil {
			t.Errorf("the import got over %s", name)
		}
		s.SetQuotas(nil)
		wantEmpty(t, s)
	}
	importInto(t, s, file, ImportOptions{})
	p.expect(t, s, 42)
}

func TestAnImportGoesOnBesideSavesAndACompaction(t *testing.T) {
	p, file := largeExport(t)
	s := open(t, Options{MaxSize: 32 << 20, Dir: memoryDir(t)})
	p.cut(8).save(t, s)
	_, err := s.Import(ctx, interrupted(file, func() {
		for seed := range 8 { // more than the store holds
			newPrompt(10+seed, 16, 250_000).save(t, s)
		}
		p.cut(16).save(t, s)
		must(t, s.Compact(ctx))
	}), ImportOptions{})
	must(t, err)
	p.expect(t, s, 42)
	p.expectSnapshot(t, s, 20)
	usage := s.Usage()[""]
	if v, err := s.Verify(ctx); err != nil || v.Damaged > 0 || stagedIn(t, s) > 0 || dirBytes(t, s.Dir()) > 32<<20 {
		t.Errorf("got %+v and %v, with %d staged payloads and %d bytes", v, err, stagedIn(t, s), dirBytes(t, s.Dir()))
	}
	s = reopen(t, s)
	if must(t, s.budget.Prepare(ctx)); s.Usage()[""] != usage {
		t.Errorf("the usage was %v, and is %v once the file has been read again", usage, s.Usage()[""])
	}
}

func init() {
	children["importer"] = func() {
		s, err := Open(Options{Dir: os.Args[1], MaxSize: 32 << 20})
		if err == nil {
			_, err = s.Import(ctx, io.MultiReader(os.Stdin, then(func() { fmt.Println("waiting"); select {} })), ImportOptions{})
		}
		panic(err)
	}
	children["committed importer"] = func() {
		s, err := Open(Options{Dir: os.Args[1], MaxSize: 32 << 20, afterImportCommit: func() { fmt.Println("waiting"); time.Sleep(time.Hour) }})
		if err == nil {
			_, err = s.Import(ctx, os.Stdin, ImportOptions{})
		}
		panic(err)
	}
}

// killImport returns the directory of a child that was killed once it had printed a line.
func killImport(t *testing.T, name string, file []byte) (dir string) {
	dir = memoryDir(t)
	child := exec.Command(os.Args[0], dir)
	child.Env, child.Stdin, child.Stderr = append(os.Environ(), childVariable+"="+name), bytes.NewReader(file), os.Stderr
	out, err := child.StdoutPipe()
	must(t, err)
	must(t, child.Start())
	_, err = bufio.NewReader(out).ReadString('\n')
	must(t, errors.Join(err, child.Process.Kill()))
	_ = child.Wait() // it reports the kill
	return dir
}

func TestAnImportThatIsKilledAtItsCommitHasBothItsKVAndItsPinOrNeither(t *testing.T) {
	p, file := largeExport(t)
	killed := func() Options { return Options{Dir: killImport(t, "committed importer", file), MaxSize: 32 << 20} }
	wantNoPinFile := func(s *Store) {
		t.Helper()
		if left, _ := os.ReadDir(filepath.Join(s.Dir(), "pins")); len(left) > 0 {
			t.Errorf("%v is left", left)
		}
	}
	s := open(t, killed())
	must(t, s.budget.Prepare(ctx))
	for seed := range 8 { // more than the store holds
		newPrompt(10+seed, 16, 250_000).save(t, s)
	}
	p.expect(t, s, 42)
	p.expectSnapshot(t, s, 20)
	must(t, s.Unpin(ctx, "team"))
	wantNoPinFile(s)

	uncommitted := killed()
	must(t, os.Remove(filepath.Join(uncommitted.Dir, "kv.db")))
	s = open(t, uncommitted)
	wantEmpty(t, s)
	wantNoPinFile(s)

	s = open(t, killed())
	must(t, s.Purge(ctx, nil))
	wantNoPinFile(s)
}

func TestAnImportThatIsKilledLeavesNothing(t *testing.T) {
	p, file := largeExport(t)
	dir := killImport(t, "importer", file[:len(file)-1])
	if dirBytes(t, dir) < int64(len(file))/3 {
		t.Fatal("little had been written, so this test proves nothing")
	}
	s := open(t, Options{Dir: dir, MaxSize: 32 << 20})
	wantEmpty(t, s)
	importInto(t, s, file, ImportOptions{})
	p.expect(t, s, 42)
}

func TestAnImportThatCannotFitIsRefusedBeforeItsKVIsRead(t *testing.T) {
	_, file := largeExport(t)
	for setting, opts := range map[string]Options{
		"cache.max_size":         {MaxSize: 8 << 20},
		"raise the quota":        {Quotas: map[string]int64{"": 8 << 20}},
		"cache.min_free":         {MinFree: 1 << 60},
		"cache.max_daily_writes": {MaxDailyWrites: 8 << 20},
	} {
		s, source := open(t, opts), bytes.NewReader(file)
		kept := newPrompt(5, 8, 100)
		if opts.MinFree == 0 {
			kept.save(t, s)
		}
		_, err := s.Import(ctx, source, ImportOptions{})
		if wantRefused(t, err, setting); len(file)-source.Len() > 4096 {
			t.Errorf("%d bytes were read before %s was refused", len(file)-source.Len(), setting)
		}
		if opts.MinFree == 0 {
			kept.expect(t, s, 8)
		}
	}
}

func TestAnImportEvictsToFitItsTenantsQuota(t *testing.T) {
	p, file := largeExport(t)
	s := open(t, Options{Dir: memoryDir(t), Quotas: map[string]int64{"": 18 << 20}})
	old, theirs := newPrompt(5, 32, 250_000).save(t, s), newPrompt(6, 8, 100).of("other").save(t, s)
	importInto(t, s, file, ImportOptions{})
	p.expect(t, s, 42)
	theirs.expect(t, s, 8)
	if left := old.restore(t, s); left == 0 || s.Usage()[""].Bytes > 18<<20 {
		t.Errorf("%d older tokens are left, and the usage is %v", left, s.Usage())
	}
}

func TestNothingIsEvictedForAFileThatIsRefused(t *testing.T) {
	p, file := largeExport(t)
	damaged := slices.Clone(file)
	damaged[len(file)-1] ^= 1
	for limit, opts := range map[string]Options{
		"a size":                          {MaxSize: 32 << 20},
		"a quota":                         {MaxSize: 32 << 20, Quotas: map[string]int64{"": 24 << 20}},
		"a quota, and the file at one go": {Quotas: map[string]int64{"": 24 << 20}},
	} {
		t.Run(limit, func(t *testing.T) {
			opts.Dir = memoryDir(t)
			s := open(t, opts)
			old := newPrompt(5, 72, 250_000).save(t, s)
			for why, bad := range map[string][]byte{"damaged": damaged, "cut off": file[:len(file)-1], "goes on": slices.Concat(file, []byte{0})} {
				_, err := s.Import(ctx, bytes.NewReader(bad), ImportOptions{})
				wantRefused(t, err, why)
				wantRefused(t, VerifyExport(bytes.NewReader(bad)), why)
				old.expect(t, s, 72)
			}
			importInto(t, s, file, ImportOptions{})
			p.expect(t, s, 42)
			p.expectSnapshot(t, s, 20)
			if old.restore(t, s) == 72 || stagedIn(t, s) > 0 {
				t.Errorf("the sound file has evicted nothing, or left %d payloads staged", stagedIn(t, s))
			}
		})
	}
}

func TestAnImportIsComparedWithTheStoresModels(t *testing.T) {
	model := func(weights, kvType string) Model {
		traits := map[string]string{"weights": DigestMark + weights, "KV type": kvType}
		return Model{Engine: "kind", Label: "/models/" + weights, Known: true, Traits: traits, Fingerprints: []string{"own"}, Tokenizer: "t", Lineage: weights}
	}
	here, p := open(t, Options{}), newPrompt(1, 10, 100)
	sent := model("a", "f16")
	sent.Aliases = []Alias{{Fingerprint: p.Namespace.Fingerprint}} // where an earlier release has stored it
	here.NoteModel("engine", "1", sent)
	p.save(t, here).pinned(t, here, "team")
	file := exported(t, here, Selection{Pin: "team"})
	if bytes.Contains(file, []byte("/models")) && os.PathSeparator == '/' {
		t.Error("the file names a folder of the sender")
	}

	for _, runsFirst := range []bool{true, false} {
		s, want := open(t, Options{}), NoEngine
		if runsFirst {
			s.NoteModel("engine", "1", model("a", "f16"))
			want = Fits
		}
		if got := importInto(t, s, file, ImportOptions{}); got.Fit != want {
			t.Errorf("got %+v, want %s", got, want)
		}
		s = reopen(t, s)
		p.wantCopy(t, s, Namespace{Fingerprint: s.NoteModel("engine", "2", model("a", "f16")).Fingerprint()}, 10)
	}

	s := open(t, Options{})
	now := s.NoteModel("engine", "1", model("a", "q8_0"))
	if got := importInto(t, s, file, ImportOptions{}); got.Fit != Recomputed || got.Changes != "KV type f16 → q8_0" || len(s.EarlierModels(now)) != 1 {
		t.Errorf("got %+v, and the earlier models %v", got, s.EarlierModels(now))
	}
	p.wantCopy(t, s, Namespace{Fingerprint: now.Fingerprint()}, 0)

	s = open(t, Options{})
	s.NoteModel("engine", "1", model("b", "f16"))
	_, err := s.Import(ctx, bytes.NewReader(file), ImportOptions{})
	wantRefused(t, err, "another model")
	wantEmpty(t, s)
}
