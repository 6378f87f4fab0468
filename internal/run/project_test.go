package run

import (
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/tidwall/gjson"

	"rekindle/backend"
	"rekindle/proxy/wire"
)

func TestProjectTextIsMovedForAnEngineThatRendersItsOwnPrompts(t *testing.T) {
	echo := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		_, _ = w.Write(body)
	}))
	defer echo.Close()
	f := newFront(&backend.Relocation{Direct: func(http.ResponseWriter, *http.Request) bool { return true }}, echo.URL)
	defer f.engine.Close()
	close(f.settled)
	const body = `{"instructions":"a\n The writable root is /p.\nb","input":[{"role":"user","content":"hi"}]}`
	for asked, holder := range map[string]string{"": "instructions", "1": "input.0.content.0.text"} {
		r, got := httptest.NewRequestWithContext(t.Context(), http.MethodPost, "/v1/responses", strings.NewReader(body)), httptest.NewRecorder()
		r.Header.Set(wire.MoveProjectTextHeader, asked)
		if f.ServeHTTP(got, r); !strings.Contains(gjson.Get(got.Body.String(), holder).Str, "/p.") {
			t.Errorf("with the header %q, the engine got %s", asked, got.Body)
		}
	}
}
