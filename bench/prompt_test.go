package bench

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/tidwall/gjson"
)

func TestPromptsFitTheirSizeUnderAnyTokenizer(t *testing.T) {
	for name, count := range map[string]func(string) int{
		"words": func(text string) int { return 30 + len(strings.Fields(text)) },
		"bytes": func(text string) int { return 5 + len(text) },
		"pieces": func(text string) (n int) {
			for word := range strings.FieldsSeq(text) {
				n += (len(word) + 2) / 3
			}
			return n
		},
	} {
		client := serve(t, func(w http.ResponseWriter, r *http.Request) {
			body, _ := io.ReadAll(r.Body)
			send(w, endChunk, fmt.Sprintf(`{"usage":{"prompt_tokens":%d}}`, count(gjson.GetBytes(body, "messages.0.content").Str)))
		})
		sizer, err := NewSizer(t.Context(), client, "m")
		if err != nil {
			t.Fatal(err)
		}
		for seed := range uint64(50) {
			want := 200 + 1009*int(seed)
			if got := count(sizer.Prompt(seed, want)); got > want+sizingSlack || got < want-sizingSlack {
				t.Errorf("%s: %d tokens, want %d", name, got, want)
			}
		}
	}
}

func TestSizerNeedsUsage(t *testing.T) {
	client := serve(t, func(w http.ResponseWriter, _ *http.Request) { send(w, textChunk, endChunk) })
	if _, err := NewSizer(t.Context(), client, "m"); err == nil || !strings.Contains(err.Error(), "include_usage") {
		t.Fatal(err)
	}
}

func TestSeedsShareNoLongPrefix(t *testing.T) {
	seen := map[string]bool{}
	for seed := range uint64(5000) {
		start := Text(seed, 16)
		if seen[start] || !strings.HasPrefix(Text(seed, 100), start) {
			t.Fatalf("seed %d starts %q", seed, start)
		}
		seen[start] = true
	}
}
