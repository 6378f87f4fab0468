//go:build e2e

package main

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/cespare/xxhash/v2"
	"github.com/tidwall/gjson"

	"rekindle/backend"
	"rekindle/backend/process"
	"rekindle/cache"
)

var stubSlots = flag.Bool("stub-slots", false, "soak with a stub of llama.cpp's slot calls, on a machine with no core to spare for the real engine")

const slotStubCommand = "serve-slot-stub"

// A copy of the test program is the stub, so that it can be supervised and killed like an engine.
func init() {
	if len(os.Args) == 4 && os.Args[1] == slotStubCommand {
		fmt.Fprintln(os.Stderr, http.ListenAndServe(os.Args[2], &slotStub{dir: os.Args[3]}))
		os.Exit(1)
	}
}

func slotStubConfig(t *testing.T) backend.Config {
	port, err := process.FreePort()
	if err != nil {
		t.Fatal(err)
	}
	address, dir := fmt.Sprint("127.0.0.1:", port), t.TempDir()
	return backend.Config{URL: "http://" + address, Kind: "llamacpp", SlotDir: dir, Command: []string{os.Args[0], slotStubCommand, address, dir}}
}

// slotStub computes no KV. Its rows are hashes of the tokens so far, and once it
// has been given any others it fails every request, as wrong KV would spoil them.
type slotStub struct {
	dir string

	mu     sync.Mutex
	slots  [2]stubSlot
	tasks  int
	spoilt bool
}

type stubSlot struct {
	Task   int  `json:"id_task,omitempty"`
	Busy   bool `json:"is_processing"`
	tokens []int32
}

func stubTokens(text string) (tokens []int32) {
	for word := range strings.FieldsSeq(text) {
		tokens = append(tokens, int32(xxhash.Sum64String(word)>>48))
	}
	return tokens
}

func (e *slotStub) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	raw, _ := io.ReadAll(r.Body) // a client that has left reads no answer
	body := gjson.ParseBytes(raw)
	if r.URL.Path == "/v1/chat/completions" {
		e.chat(w, r, body)
		return
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	var reply any = []any{}
	switch path := r.URL.Path; path {
	case "/v1/models":
		reply = json.RawMessage(`{"data":[{"id":"tiny"}]}`)
	case "/props":
		reply = map[string]any{"media_marker": fmt.Sprint(os.Getpid()), "total_slots": len(e.slots), "default_generation_settings": map[string]int{"n_ctx": 4096}}
	case "/slots":
		reply = e.slots
	case "/apply-template":
		reply = map[string]string{"prompt": body.Get("messages.0.content").Str}
	case "/tokenize":
		reply = map[string]any{"tokens": stubTokens(body.Get("content").Str)}
	case "/completion":
		var tokens []int32
		_ = json.Unmarshal([]byte(body.Get("prompt").Raw), &tokens) // the adapter wrote it
		at, _ := e.occupy(body, tokens)
		reply = map[string]int{"id_slot": at}
	case "/slots/0", "/slots/1":
		at, _ := strconv.Atoi(filepath.Base(path)) // a digit
		counts, err := e.act(&e.slots[at], r.URL.Query().Get("action"), filepath.Join(e.dir, body.Get("filename").Str))
		if reply = counts; err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
			return
		}
	}
	_ = json.NewEncoder(w).Encode(reply) // as above
}

// occupy gives a task the slot that it names, or else the idle one that shares most with it. The caller holds mu.
func (e *slotStub) occupy(request gjson.Result, tokens []int32) (at, cached int) {
	shared := func(i int) int { return cache.SharedTokens(e.slots[i].tokens, tokens) }
	if named := request.Get("id_slot"); named.Exists() && named.Int() >= 0 {
		at = int(named.Int())
	} else if e.slots[0].Busy || !e.slots[1].Busy && shared(1) > shared(0) {
		at = 1
	}
	e.tasks++
	cached, e.slots[at].Task, e.slots[at].tokens = shared(at), e.tasks, tokens
	return at, cached
}

func (e *slotStub) chat(w http.ResponseWriter, r *http.Request, request gjson.Result) {
	tokens, wanted := stubTokens(request.Get("messages.0.content").Str), int(request.Get("max_tokens").Int())
	e.mu.Lock()
	at, cached := e.occupy(request, tokens)
	spoilt := e.spoilt
	e.slots[at].Busy = true
	e.mu.Unlock()
	stream := request.Get("stream").Bool() && !spoilt
	for i := 0; i < wanted && soakSleep(r.Context(), 2*time.Millisecond); i++ {
		if stream {
			w.Header().Set("Content-Type", "text/event-stream")
			fmt.Fprint(w, `data: {"choices":[{"delta":{"content":" ab"}}]}`+"\n\n")
			w.(http.Flusher).Flush()
		}
	}
	e.mu.Lock()
	e.slots[at].Busy = false
	e.mu.Unlock()
	counts := fmt.Sprintf(`"timings":{"cache_n":%d,"prompt_n":%d,"predicted_n":%d}`, cached, len(tokens)-cached, wanted)
	switch {
	case spoilt:
		http.Error(w, "a restore had wrong bytes", http.StatusInternalServerError)
	case stream:
		fmt.Fprintf(w, "data: {\"choices\":[{\"finish_reason\":\"length\"}],%s}\n\ndata: [DONE]\n\n", counts)
	default:
		fmt.Fprintf(w, `{"choices":[{"message":{"content":%q}}],%s}`, strings.Repeat(" ab", wanted), counts)
	}
}

func (e *slotStub) act(slot *stubSlot, action, path string) (map[string]int, error) {
	switch action {
	case "save":
		file := stubSlotFile(slot.tokens)
		return map[string]int{"n_written": len(file)}, os.WriteFile(path, file, 0o600)
	case "restore":
		file, err := os.ReadFile(path)
		if err != nil {
			return nil, err
		}
		slot.tokens = make([]int32, binary.LittleEndian.Uint32(file[8:]))
		_, err = binary.Decode(file[12:], binary.LittleEndian, slot.tokens)
		e.spoilt = e.spoilt || !bytes.Equal(file, stubSlotFile(slot.tokens))
		return map[string]int{"n_restored": len(slot.tokens)}, err
	}
	erased := len(slot.tokens)
	slot.tokens = nil
	return map[string]int{"n_erased": erased}, nil
}

// stubSlotFile has one layer (see backend/llamacpp/internal/slotfile).
func stubSlotFile(tokens []int32) (file []byte) {
	const magic, version, rowBytes = 0x67677371, 2, 1024
	put := func(words ...int32) { file, _ = binary.Append(file, binary.LittleEndian, words) } // of a fixed size
	put(slices.Concat([]int32{magic, version, int32(len(tokens))}, tokens, []int32{1, int32(len(tokens))})...)
	for position := range tokens {
		put(int32(position), 1, 0)
	}
	put(0, 1)
	for section := range uint64(2) {
		put(1, rowBytes, 0)
		sum := section
		for _, token := range tokens {
			sum = sum*0x9E3779B97F4A7C15 + uint64(token)
			file = append(file, bytes.Repeat(binary.LittleEndian.AppendUint64(nil, sum), rowBytes/8)...)
		}
	}
	return file
}
