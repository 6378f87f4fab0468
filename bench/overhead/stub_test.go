//go:build e2e

package overhead

import (
	"bytes"
	"cmp"
	"fmt"
	"net/http"
	"os"
	"strconv"
	"sync"
	"time"
)

const (
	stubTokens = 8
	chunkHead  = `data: {"id":"chatcmpl-0123456789abcdef","object":"chat.completion.chunk","created":1,"model":"stub","choices":`
	// Each token is the time at which the stub sent it, after this mark.
	stampMark = `"content":"@`
)

var stubBodies = sync.Pool{New: func() any { return new(bytes.Buffer) }}

// serveStub is an engine that computes nothing. A request's query may give
// `tokens`, the pause before `every` one of them, and the MiB of KV to `save`.
func serveStub(address string) error {
	go exitWithParent()
	store := dialStore()
	mux := http.NewServeMux()
	mux.HandleFunc("GET /", func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprint(w, `{"object":"list","data":[{"id":"stub","object":"model"}]}`)
	})
	mux.HandleFunc("POST /v1/chat/completions", func(w http.ResponseWriter, r *http.Request) {
		body := stubBodies.Get().(*bytes.Buffer)
		defer stubBodies.Put(body)
		body.Reset()
		_, err := body.ReadFrom(r.Body)
		if err == nil && store != nil {
			err = store.serve(r)
		}
		if err != nil {
			http.Error(w, err.Error(), http.StatusInternalServerError)
			return
		}
		query := r.URL.Query()
		tokens, _ := strconv.Atoi(query.Get("tokens"))     // absent is 0
		every, _ := time.ParseDuration(query.Get("every")) // absent is 0
		streamTokens(w, cmp.Or(tokens, stubTokens), every)
		// The option comes last, and a search of the whole body would add to every figure.
		if b := body.Bytes(); bytes.Contains(b[max(0, len(b)-200):], []byte("include_usage")) {
			fmt.Fprintf(w, chunkHead+`[],"usage":{"prompt_tokens":%d,"completion_tokens":%d,"prompt_tokens_details":{"cached_tokens":0}}}`+"\n\n", len(b)/4, stubTokens)
		}
		fmt.Fprint(w, "data: [DONE]\n\n")
	})
	return http.ListenAndServe(address, mux)
}

func exitWithParent() {
	for parent := os.Getppid(); os.Getppid() == parent; {
		time.Sleep(time.Second)
	}
	os.Exit(0)
}

func streamTokens(w http.ResponseWriter, tokens int, every time.Duration) {
	w.Header().Set("Content-Type", "text/event-stream")
	chunk, start := []byte(nil), time.Now()
	for i := range tokens {
		time.Sleep(time.Until(start.Add(time.Duration(i) * every)))
		chunk = strconv.AppendInt(append(chunk[:0], chunkHead+`[{"index":0,"delta":{`+stampMark...), time.Now().UnixNano(), 10)
		chunk = append(chunk, `"},"finish_reason":null}]}`+"\n\n"...)
		if _, err := w.Write(chunk); err != nil {
			return
		}
		w.(http.Flusher).Flush()
	}
	fmt.Fprint(w, chunkHead+`[{"index":0,"delta":{},"finish_reason":"stop"}]}`+"\n\n")
}
