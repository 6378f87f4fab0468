package handover

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/fstest"

	"github.com/tidwall/gjson"

	"rekindle/backend"
	"rekindle/backend/internal/memfile"
	"rekindle/backend/llamacpp/internal/client"
	"rekindle/backend/llamacpp/internal/slotfile"
	"rekindle/backend/llamacpp/internal/slotfile/sample"
)

// slotFiles stands in for an engine's save and restore calls, and notes whether each came by a link.
type slotFiles struct {
	*Folder
	log       bytes.Buffer
	content   []byte
	linkFault func(http.ResponseWriter) // if not nil, it answers a call that comes by a link
	calls     []string
}

func newSlotFiles(t *testing.T) *slotFiles {
	isRAMDisk = func(string) bool { return false } // wherever TMPDIR is
	t.Cleanup(func() { isRAMDisk = memfile.IsRAMDisk })
	e := &slotFiles{content: sample.Slot{Positions: sample.InOrder(100)}.Bytes()}
	engine := httptest.NewServer(e)
	t.Cleanup(engine.Close)
	e.Folder = &Folder{
		Dir: t.TempDir(), Server: client.Server{HTTP: backend.NewClient(engine.URL, "")}, Store: openStore(t),
		Log: slog.New(slog.NewTextHandler(&e.log, nil)), Life: t.Context(), Workers: &sync.WaitGroup{},
	}
	t.Cleanup(e.Workers.Wait)
	return e
}

func (e *slotFiles) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	body, _ := io.ReadAll(r.Body)
	path, action, way := filepath.Join(e.Dir, gjson.GetBytes(body, "filename").Str), r.URL.Query().Get("action"), "file"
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
	c, err := e.Save(t.Context(), &Saving{Bytes: 1600})
	must(t, err)
	defer c.Release()
	cutUp(c)
	must(t, e.Restore(t.Context(), 0, c.Source(c.Prompt)))
	e.Workers.Wait()
	if left, _ := os.ReadDir(e.Dir); !slices.Equal(e.calls, want) || len(left) > 0 {
		t.Fatalf("the calls were %q, want %q; left behind: %v", e.calls, want, left)
	}
}

func (e *slotFiles) wantSaid(t *testing.T, cause string) {
	t.Helper()
	if strings.Count(e.log.String(), "\n") != 1 || !strings.Contains(e.log.String(), cause) || !strings.Contains(e.Describe(), cause) {
		t.Errorf("want %q once; the log has %q, and doctor says %q", cause, e.log.String(), e.Describe())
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
	e.Tier.Add(&Copy{File: &slotfile.File{Size: 1600}, InMemory: true}, true)
	e.roundTrip(t, "save by file", "restore by file")
}

func TestAPromptThatStaysOffTheDiskIsNeverSavedToAFile(t *testing.T) {
	e := newSlotFiles(t)
	e.linkFault = refuse
	if _, err := e.Save(t.Context(), &Saving{MemoryOnly: true}); !errors.Is(err, ErrNotInMemory) || !slices.Equal(e.calls, []string{"save by link"}) {
		t.Errorf("got %v after %q", err, e.calls)
	}
}

func TestCancellingACopyFailsTheEnginesWriteAndStartsNoOther(t *testing.T) {
	e := newSlotFiles(t)
	saving := &Saving{}
	e.linkFault = func(w http.ResponseWriter) {
		saving.Cancel()
		names, _ := os.ReadDir(e.Dir)
		if err := os.WriteFile(filepath.Join(e.Dir, names[0].Name()), e.content, 0o600); err == nil {
			t.Error("the engine can still write")
		}
		refuse(w)
	}
	if _, err := e.Save(t.Context(), saving); !errors.Is(err, ErrCancelled) || !slices.Equal(e.calls, []string{"save by link"}) {
		t.Errorf("got %v after %q", err, e.calls)
	}
	e.linkFault = nil
	e.roundTrip(t, "save by link", "restore by link")
}
