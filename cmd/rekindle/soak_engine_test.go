//go:build e2e

package main

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/cespare/xxhash/v2"
	"github.com/tidwall/gjson"
)

// soakEngine is a fake, for the faults that a real engine cannot be told to have. Every
// token is a digest of the prompt, so a byte that strays into another request shows.
type soakEngine struct {
	t      *testing.T
	addr   string
	server *http.Server
	frozen sync.RWMutex
}

func startSoakEngine(t *testing.T) *soakEngine {
	e := &soakEngine{t: t, addr: "127.0.0.1:0"}
	e.listen()
	t.Cleanup(func() { e.server.Close() })
	return e
}

func (e *soakEngine) url() string { return "http://" + e.addr }

func (e *soakEngine) listen() {
	l, err := net.Listen("tcp", e.addr)
	if err != nil {
		e.t.Error(err)
		return
	}
	server := &http.Server{Handler: e}
	e.addr, e.server = l.Addr().String(), server
	go func() { _ = server.Serve(l) }() // ends with Close
}

func (e *soakEngine) restart(death *atomic.Int64) {
	death.Store(time.Now().UnixNano())
	e.server.Close()
	death.Store(time.Now().UnixNano())
	time.Sleep(200 * time.Millisecond)
	e.listen()
}

// freeze keeps the connections open and answers nothing, not even a health check.
func (e *soakEngine) freeze(d time.Duration, death *atomic.Int64) {
	e.frozen.Lock()
	defer e.frozen.Unlock()
	const givenUpAfter = 20 * time.Second
	if d >= givenUpAfter { // its streams break at some point within the freeze
		death.Store(time.Now().Add(d).UnixNano())
	}
	time.Sleep(d)
}

func (e *soakEngine) thaw() {
	e.frozen.RLock()
	defer e.frozen.RUnlock()
}

func soakToken(prompt string) string { return fmt.Sprintf("%016x", xxhash.Sum64String(prompt)) }

func (e *soakEngine) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	body, err := io.ReadAll(r.Body)
	if e.thaw(); r.Method == http.MethodGet || err != nil {
		fmt.Fprint(w, `{"data":[{"id":"fake"}]}`)
		return
	}
	request := gjson.ParseBytes(body)
	token, tokens, fault := soakToken(request.Get("messages.0.content").Str), int(request.Get("max_tokens").Int()), request.Get("user").Str
	const usage = `"usage":{"prompt_tokens":100,"completion_tokens":10,"prompt_tokens_details":{"cached_tokens":60}}`
	if !request.Get("stream").Bool() {
		fmt.Fprintf(w, `{"choices":[{"message":{"content":%q},"finish_reason":"length"}],%s}`, strings.Repeat(token, tokens), usage)
		return
	}
	padding := ""
	if fault == "flood" {
		padding = strings.Repeat("x", 256<<10)
	}
	w.Header().Set("Content-Type", "text/event-stream")
	for i := range tokens {
		e.thaw()
		fmt.Fprintf(w, "data: {\"choices\":[{\"delta\":{\"content\":%q}}],\"padding\":\"%s\"}\n\n", token, padding)
		if http.NewResponseController(w).Flush() != nil {
			return
		}
		switch {
		case i != tokens/2:
		case fault == "die":
			panic(http.ErrAbortHandler)
		case fault == "hang":
			<-r.Context().Done()
			return
		case fault == "stall":
			soakSleep(r.Context(), 300*time.Millisecond)
		}
	}
	fmt.Fprintf(w, "data: {\"choices\":[{\"delta\":{},\"finish_reason\":\"length\"}]}\n\ndata: {\"choices\":[],%s}\n\ndata: [DONE]\n\n", usage)
}
