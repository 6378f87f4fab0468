package llamacpp

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"testing/fstest"

	"github.com/tidwall/gjson"

	"rekindle/backend"
	"rekindle/backend/internal/memfile"
	"rekindle/cache"
)

// BenchmarkStoreToSlotFile is rekindle's share of a restore, for 4K tokens in SmolLM2-135M's shape.
func BenchmarkStoreToSlotFile(b *testing.B) {
	l := &layout{Streams: 1, Head: make([]byte, 8), Sections: slices.Repeat([]section{{make([]byte, 12), 384, 1}}, 60)}
	chain := cache.Chain{Tokens: make([]int32, 4096)}
	store, err := cache.Open(cache.Options{Dir: b.TempDir(), MaxSize: 1 << 30})
	if err != nil {
		b.Fatal(err)
	}
	defer store.Close()
	block, dir := make([]byte, cache.DefaultBlockTokens*l.tokenBytes()), b.TempDir()
	if err := store.Save(b.Context(), chain, func(int) ([]byte, error) { return block, nil }); err != nil {
		b.Fatal(err)
	}
	src := storedSource(store, form{rows: l}, chain.Namespace, prompt{tokens: chain.Tokens})
	for name, create := range map[string]func() (*os.File, error){
		"disk": func() (*os.File, error) { return os.CreateTemp(dir, "") }, "memory": memfile.Create,
	} {
		b.Run(name, func(b *testing.B) {
			b.SetBytes(src.bytes)
			for b.Loop() {
				file, err := create()
				if err == nil {
					err = src.write(b.Context(), file)
				}
				if err != nil {
					b.Fatal(err)
				}
				b.StopTimer()
				file.Close()
				os.Remove(file.Name())
				b.StartTimer()
			}
		})
	}
}

func TestBlocksReadStraightIntoMemoryMakeTheSameFileAsWrites(t *testing.T) {
	wide := &layout{shape: shape{CellExtra: 12}, Streams: 2, Head: make([]byte, 8), Sections: []section{{make([]byte, 12), 20_001, 1}, {make([]byte, 12), 2, 1500}}}
	f := form{rows: wide, draft: &layout{Streams: 1, Sections: []section{{make([]byte, 12), 100, 1}}}, withDraft: true}
	chain, random := cache.Chain{Tokens: make([]int32, 300)}, rand.NewChaCha8([32]byte{})
	store := openStore(t)
	must(t, store.Save(t.Context(), chain, func(i int) ([]byte, error) {
		block := make([]byte, int64(min(64, 300-64*i))*f.tokenBytes())
		_, err := random.Read(block)
		return block, err
	}))
	for _, tokens := range []int{1, 128, 130, 300} {
		p := prompt{tokens: chain.Tokens[:tokens]}
		file, err := memfile.Create()
		must(t, err)
		defer file.Close()
		w, err := newSlotWriter(file, f, p, nil)
		must(t, err)
		err = loadRows(t.Context(), store, store.Match(cache.Chain{Tokens: p.tokens}), w, true)
		if errors.Is(err, syscall.EINVAL) {
			t.Skip("this kernel cannot fill a mapping ahead, so restores use pwrite")
		}
		must(t, err)
		must(t, w.finish())
		got, err := io.ReadAll(file)
		must(t, err)
		if !bytes.Equal(got, written(t, storedSource(store, f, chain.Namespace, p))) {
			t.Errorf("the file of %d tokens differs", tokens)
		}
	}
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func openStore(t *testing.T) *cache.Store {
	store, err := cache.Open(cache.Options{Dir: t.TempDir(), MaxSize: 64 << 20})
	must(t, err)
	t.Cleanup(func() { store.Close() })
	return store
}

// slotFiles stands in for an engine's save and restore calls, and notes whether each came by a link.
type slotFiles struct {
	*run
	log       bytes.Buffer
	content   []byte
	linkFault func(http.ResponseWriter) // if not nil, it answers a call that comes by a link
	calls     []string
}

func newSlotFiles(t *testing.T) *slotFiles {
	isRAMDisk = func(string) bool { return false } // wherever TMPDIR is
	t.Cleanup(func() { isRAMDisk = memfile.IsRAMDisk })
	e := &slotFiles{content: sample{positions: inOrder(100)}.bytes()}
	engine := httptest.NewServer(e)
	t.Cleanup(engine.Close)
	env := backend.Env{Client: backend.NewClient(engine.URL, ""), Store: openStore(t), Log: slog.New(slog.NewTextHandler(&e.log, nil))}
	e.run = &run{env: env, server: server{client: env.Client}, slotDir: t.TempDir(), slots: make([]slot, 1), workers: &sync.WaitGroup{}}
	return e
}

func (e *slotFiles) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	body, _ := io.ReadAll(r.Body)
	path, action, way := filepath.Join(e.slotDir, gjson.GetBytes(body, "filename").Str), r.URL.Query().Get("action"), "file"
	if _, err := os.Readlink(path); err == nil {
		way = "link"
	}
	e.calls = append(e.calls, action+" by "+way)
	if way == "link" && e.linkFault != nil {
		e.linkFault(w)
	} else if action == "save" && os.WriteFile(path, e.content, 0o666) == nil {
		fmt.Fprintf(w, `{"n_written":%d}`, len(e.content))
	} else if got, _ := os.ReadFile(path); bytes.Equal(got, e.content) {
		fmt.Fprint(w, `{"n_restored":100}`)
	}
}

// roundTrip saves and restores a slot, and checks how that went.
func (e *slotFiles) roundTrip(t *testing.T, want ...string) {
	t.Helper()
	e.calls = nil
	h, err := e.copyTokens(t.Context(), 0, 100)
	must(t, err)
	defer h.close()
	h.storeAs(form{versions: h.versions, rows: h.target.layout()}, cache.Chain{Tokens: h.tokens}, false)
	must(t, e.loadFrom(t.Context(), 0, h.source(h.prompt)))
	e.workers.Wait()
	if left, _ := os.ReadDir(e.slotDir); !slices.Equal(e.calls, want) || len(left) > 0 {
		t.Fatalf("the calls were %q, want %q; left behind: %v", e.calls, want, left)
	}
}

func (e *slotFiles) wantSaid(t *testing.T, cause string) {
	t.Helper()
	if strings.Count(e.log.String(), "\n") != 1 || !strings.Contains(e.log.String(), cause) || !strings.Contains(e.describeTransfers(), cause) {
		t.Errorf("want %q once; the log has %q, and doctor says %q", cause, e.log.String(), e.describeTransfers())
	}
}

func refuse(w http.ResponseWriter) {
	http.Error(w, "Unable to save slot", http.StatusInternalServerError)
}

func TestAnEngineThatCannotFollowALinkGetsFilesFromThenOn(t *testing.T) {
	for name, fault := range map[string]func(http.ResponseWriter){
		"it says so": refuse, "it writes nothing": func(w http.ResponseWriter) { fmt.Fprint(w, `{"n_written":0}`) },
	} {
		t.Run(name, func(t *testing.T) {
			e := newSlotFiles(t)
			e.linkFault = fault
			e.roundTrip(t, "save by link", "save by file", "restore by file")
			e.roundTrip(t, "save by file", "restore by file")
			e.wantSaid(t, "cannot follow")
		})
	}
}

func TestOneFailedSaveToMemoryIsMadeAgainToAFileAndNotHeldAgainstTheEngine(t *testing.T) {
	e := newSlotFiles(t)
	e.roundTrip(t, "save by link", "restore by link")
	e.linkFault = func(w http.ResponseWriter) { e.linkFault = nil; refuse(w) }
	e.roundTrip(t, "save by link", "save by file", "restore by link")
	e.roundTrip(t, "save by link", "restore by link")
}

func TestHandOversTakeAQuarterOfTheAvailableMemoryAtMost(t *testing.T) {
	defer func(real fs.FS) { system = real }(system)
	available := func(kiB int) {
		system = fstest.MapFS{"proc/meminfo": {Data: fmt.Appendf(nil, "MemAvailable: %d kB\n", kiB)}}
	}
	e := newSlotFiles(t) // its rows have 1,600 bytes
	available(7)
	e.roundTrip(t, "save by link", "restore by link")
	available(6)
	e.roundTrip(t, "save by file", "restore by file")
	e.wantSaid(t, "does not fit")
	available(7)
	e.roundTrip(t, "save by link", "restore by link")
	e.spool = []*handover{{slotFile: &slotFile{size: 1600}, inMemory: true}}
	e.roundTrip(t, "save by file", "restore by file")
}

func TestAFileThatIsUsedAgainHoldsNothingOfTheEarlierSlot(t *testing.T) {
	e := newSlotFiles(t)
	e.life, e.transfers.linksWork = t.Context(), true
	t.Cleanup(e.workers.Wait)
	f := form{rows: &layout{Streams: 3, Sections: slices.Repeat([]section{{make([]byte, 12), 10_001, 1}}, 3)}}
	random, store := rand.NewChaCha8([32]byte{}), e.env.Store
	for i, tokens := range []int{300, 150, 1, 290, 100, 200} {
		chain, kv := cache.Chain{Tokens: slices.Repeat([]int32{int32(i)}, tokens)}, make([]byte, int64(tokens)*f.tokenBytes())
		_, _ = random.Read(kv)
		blocks := slices.Collect(slices.Chunk(kv, 64*int(f.tokenBytes())))
		f.whole = i == 4
		if f.whole {
			must(t, store.SaveSnapshot(t.Context(), chain, int64(len(kv)), bytes.NewReader(kv)))
		} else {
			must(t, store.Save(t.Context(), chain, func(i int) ([]byte, error) { return blocks[i], nil }))
		}
		src := storedSource(store, f, chain.Namespace, prompt{tokens: chain.Tokens})
		must(t, e.withFile(t.Context(), src, func(file transferFile, _ int64) error {
			got, err := os.ReadFile(filepath.Join(e.slotDir, file.name))
			if !bytes.Equal(got, written(t, src)) {
				t.Errorf("the file of %d tokens differs from a new one", tokens)
			}
			return err
		}))
	}
}
