package prompt

import (
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"rekindle/backend"
	"rekindle/backend/llamacpp/internal/client"
)

// countingReader counts the bytes that it sends to its engine.
type countingReader struct {
	Reader
	sent atomic.Int64
}

func newCountingReader(t *testing.T, engine http.Handler) *countingReader {
	r := &countingReader{}
	front := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		r.sent.Add(req.ContentLength)
		engine.ServeHTTP(w, req)
	}))
	r.Server.HTTP = backend.NewClient(front.URL, "")
	t.Cleanup(front.Close)
	return r
}

// check wants the tokens that the engine makes of the whole text, and returns how many bytes were sent for them.
func (r *countingReader) check(t *testing.T, scope, text string) (sent int) {
	t.Helper()
	want, err := r.Server.Tokenize(t.Context(), text, true)
	if err != nil {
		t.Fatal(err)
	}
	r.sent.Store(0)
	if got, err := r.tokenize(t.Context(), scope, text, true); err != nil || !slices.Equal(got, want) {
		t.Fatalf("got %d tokens in place of the engine's %d, and error %v, for a text that ends %q", len(got), len(want), err, text[len(text)-60:])
	}
	return int(r.sent.Load())
}

// oddTokenizer has a control token, a longer one that contains it, and an ordinary token that only looks like one.
func oddTokenizer(w http.ResponseWriter, req *http.Request) {
	call := struct {
		Content    string
		Special    bool `json:"parse_special"`
		WithPieces bool `json:"with_pieces"`
	}{Special: true}
	_ = json.NewDecoder(req.Body).Decode(&call) // the client wrote it
	pattern, tokens := `<b>|.`, []any{}
	if call.Special {
		pattern = `x<m>y|<m>|` + pattern
	}
	for _, piece := range regexp.MustCompile(pattern).FindAllString(call.Content, -1) {
		id := 1000*len(piece) + int(piece[len(piece)/2])
		if call.WithPieces {
			tokens = append(tokens, client.Fields{"id": id, "piece": piece})
		} else {
			tokens = append(tokens, id)
		}
	}
	_, _ = w.Write(client.Fields{"tokens": tokens}.Encode()) // the client reports a failure
}

func TestKnownTextIsSentAgainWhereverItsTokensCouldDifferOrAreAnothers(t *testing.T) {
	long := strings.Repeat("ab", minSplitBytes) + "x"
	for _, c := range []struct {
		name, before, text, scope string
		forget, spared            bool
	}{
		{name: "the next turn", before: long + "<m>a", text: long + "<m>b<m>c", spared: true},
		{name: "an edit", before: long + "<m>a", text: "c" + long + "<m>a"},
		{name: "another scope", before: long + "<m>a", text: long + "<m>a", scope: "other"},
		{name: "after Forget", before: long + "<m>a", text: long + "<m>a", forget: true},
		{name: "a longer token takes the separator", before: long + "<m>a", text: long + "<m>y<m>"},
		{name: "a longer token took the separator", before: long + "<m>y<m>", text: long + "<m>a<m>"},
		{name: "no control token", before: long + "<b>a", text: long + "<b>c"},
	} {
		t.Run(c.name, func(t *testing.T) {
			r := newCountingReader(t, http.HandlerFunc(oddTokenizer))
			if r.check(t, "", c.before); c.forget {
				r.Forget()
			}
			if sent := r.check(t, c.scope, c.text); sent < len(long) != c.spared {
				t.Errorf("%d bytes were sent", sent)
			}
		})
	}
}
