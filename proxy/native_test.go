package proxy

import (
	"net/http"
	"strings"
	"testing"

	"rekindle/backend"
	"rekindle/proxy/stats"
)

const nativeStream = `data: {"index":0,"content":"hi","stop":false}` + "\n\n" +
	`data: {"index":0,"content":"","stop":true,"tokens_evaluated":1000,"tokens_predicted":1,"timings":{"cache_n":900,"prompt_n":100}}` + "\n\n"

func TestCompletionAndInfillAreInferenceAlsoWhereTheConfigListsThem(t *testing.T) {
	for path, api := range map[string]string{"/completion": "/completion", "/completions": "/completion", "/infill": "/infill"} {
		for _, routes := range [][]string{nil, {path}, {"/*"}} {
			paths := make(chan string, 2)
			b := newBench(t, func(w http.ResponseWriter, r *http.Request) {
				paths <- r.URL.Path
				emit(w, nativeStream)
			}, withBegin(func(req backend.Request) (backend.Admission, error) {
				paths <- req.Path
				return backend.Admission{ActiveRequest: backend.PlainRequest{}, Body: req.Body, Prefilled: 100}, nil
			}), func(o *Options) { o.Routes = routes })
			const request = `{"prompt":"a","stream":true}`
			_, text := b.post(path, request)
			if !strings.Contains(text, `"cache_n":800,"prompt_n":200`) || b.lastReceived() != request {
				t.Fatalf("%s under %v: the engine got %s, and the client %s", path, routes, b.lastReceived(), text)
			}
			if begun, sent := <-paths, <-paths; begun != api || sent != path {
				t.Errorf("%s was begun as %s and sent to %s", path, begun, sent)
			}
			if got := b.latest(); got.API != api || got.Outcome != stats.OK || got.CachedTokens != 800 || got.TTFT == 0 {
				t.Errorf("%s was recorded as %+v", path, got)
			}
		}
	}
}

func TestAnEngineWithoutInfillAnswersForItself(t *testing.T) {
	b := newBench(t, answers(http.StatusNotFound, `{"detail":"Not Found"}`))
	resp, text := b.post("/infill", `{"input_prefix":"a"}`)
	if resp.StatusCode != http.StatusNotFound || text != `{"detail":"Not Found"}` || len(b.received) != 1 {
		t.Errorf("after %d requests the client got %d %s", len(b.received), resp.StatusCode, text)
	}
}
