package proxy

import (
	"io"
	"net/http"
	"testing"

	"rekindle/backend"
)

// finishing reports each Finish.
type finishing struct {
	backend.PlainRequest
	outcomes chan backend.Outcome
}

func (f finishing) Finish(o backend.Outcome) backend.Reuse {
	f.outcomes <- o
	return backend.Reuse{}
}

func TestAForwardedRouteThatTakesASlotGoesThroughTheAdapter(t *testing.T) {
	for name, c := range map[string]struct {
		reply    http.HandlerFunc
		complete bool
	}{
		"whole":   {answers(http.StatusOK, "{}"), true},
		"refused": {answers(http.StatusBadRequest, "{}"), false},
		"broken": {func(w http.ResponseWriter, _ *http.Request) {
			emit(w, tokenEvent)
			breakConnection()
		}, false},
	} {
		begun, outcomes := make(chan backend.Request, 2), make(chan backend.Outcome, 2)
		t.Run(name, func(t *testing.T) {
			b := newBench(t, c.reply, withBegin(func(req backend.Request) (backend.Admission, error) {
				begun <- req
				return backend.Admission{ActiveRequest: finishing{outcomes: outcomes}, Body: []byte("edited")}, nil
			}), func(o *Options) {
				o.Keys = []Key{{Token: "k", Tenant: "team"}}
				o.Engines[0].TakesSlot = func(path string) bool { return path == "/v1/embeddings" }
			})
			for _, path := range []string{"/v1/moderations", "/v1/embeddings"} {
				_, _ = io.ReadAll(b.open(t.Context(), path, `{"model":"m","cache_salt":"s"}`, "X-Api-Key", "k").Body)
			}
			if len(begun) != 1 || b.lastReceived() != "edited" {
				t.Fatalf("%d requests were begun, and the engine got %s", len(begun), b.lastReceived())
			}
			if req := <-begun; !req.Opaque || req.Path != "/v1/embeddings" || req.Model != "m" || req.Tenant != "team" || req.Salt == "" || req.ID == "" {
				t.Errorf("the adapter got %+v", req)
			}
		})
		want := backend.NoCounts
		want.Complete = c.complete
		if len(outcomes) != 1 || <-outcomes != want {
			t.Errorf("%s: it was not finished once, as %+v", name, want)
		}
	}
}

func TestAForwardedRequestThatIsRefusedIsNotSent(t *testing.T) {
	b := newBench(t, answers(http.StatusOK, "{}"), withBegin(func(backend.Request) (backend.Admission, error) {
		return backend.Admission{}, cannotIsolate
	}), func(o *Options) { o.Engines[0].TakesSlot = func(string) bool { return true } })
	if resp, _ := b.post("/v1/audio/transcriptions", "--a form--"); resp.StatusCode != cannotIsolate.Status || b.lastReceived() != "" {
		t.Errorf("the client got %d, and the engine %q", resp.StatusCode, b.lastReceived())
	}
}
