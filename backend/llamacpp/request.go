package llamacpp

import (
	"context"
	"encoding/json"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/tidwall/gjson"
	"golang.org/x/sync/semaphore"

	"rekindle/backend"
	"rekindle/backend/llamacpp/internal/client"
	"rekindle/backend/llamacpp/internal/placement"
	"rekindle/backend/llamacpp/internal/prompt"
	"rekindle/backend/llamacpp/internal/slotfile"
	"rekindle/cache"
)

// maxTokenBytes is far more text than an average token stands for.
const maxTokenBytes = 32

// request is what has been read of one. Any goroutine may use it.
type request struct {
	placement.Request // without the tokens; see forPlacement

	run       *run
	outgoing  backend.Request
	kind      prompt.Kind
	fields    client.Object
	store     bool            // its KV is to reach the disk
	unnamed   bool            // its KV depends on more than its scope and its tokens, so it is never copied
	lora      json.RawMessage // its choice of adapters
	maxTokens int             // of its reply; negative if it sets no limit
	rested    bool            // see backend.Recomputation
	release   func()          // lets a router unload the model

	reading   *semaphore.Weighted // held while the engine tokenizes it
	rendering atomic.Pointer[prompt.Rendering]
	tokens    atomic.Pointer[prompt.Prompt]
	guess     atomic.Pointer[guess] // stands in until there are tokens
}

func newRequest(r *run, outgoing backend.Request, release func()) *request {
	req := &request{
		run: r, outgoing: outgoing, kind: prompt.KindOf(outgoing.Path), fields: client.ReadObject(string(outgoing.Body)),
		maxTokens: -1, release: release, reading: semaphore.NewWeighted(1),
	}
	req.Scope, req.Hashes = placement.Scope{Tenant: outgoing.Tenant, Salt: outgoing.Salt}, outgoing.Hashes
	req.Slot, req.Afresh, req.Infill = placement.NoSlot, r.settings.NoReuse, req.kind == prompt.Infill
	if asked := req.fields["id_slot"]; asked.Type == gjson.Number && asked.Int() >= 0 && len(r.slots) > 0 {
		req.Slot = int(asked.Int() % int64(len(r.slots)))
	}
	if asked := req.fields["cache_prompt"]; asked.IsBool() {
		req.Afresh = !asked.Bool()
	}
	for _, name := range []string{"max_tokens", "max_completion_tokens", "n_predict"} {
		if limit := req.fields[name]; limit.Type == gjson.Number {
			req.maxTokens = int(limit.Int())
		}
	}
	req.Form, req.Tasks = req.readForm()
	if r.adapters != "" {
		req.chooseAdapters(r.adapters)
	}
	// KV that the engine has shifted into place is approximate. The engine's own setting is in the fingerprint.
	shifted := req.fields["n_cache_reuse"].Int() > 0
	if req.Shifts = shifted || r.settings.CacheReuse > 0; shifted {
		req.Scope.Variant += "+shifted"
	}
	req.store = r.storing && !outgoing.NoStore && !req.unnamed && req.Form == placement.OnePrompt
	req.OffDisk = !req.store
	return req
}

// readForm also counts the tasks that the engine will make of the request.
func (req *request) readForm() (placement.Form, int) {
	path, f := req.outgoing.Path, req.fields
	choices := req.choices()
	switch {
	case req.outgoing.Opaque && (strings.Contains(path, "embedding") || strings.Contains(path, "rerank")):
		return placement.Embedding, max(prompt.Count(f["input"]), prompt.Count(f["content"]), prompt.Count(f["documents"]), prompt.Count(f["texts"]))
	case req.outgoing.Opaque:
		return placement.Unreadable, choices * prompt.Count(f["prompt"])
	case req.kind == prompt.Completion && prompt.Count(f["prompt"]) > 1:
		return placement.PromptList, choices * prompt.Count(f["prompt"])
	}
	return placement.OnePrompt, choices
}

func (req *request) choices() int {
	return int(max(req.fields["n"].Int(), req.fields["n_cmpl"].Int(), 1))
}

// worthSplitting reports whether this is a list with a prompt that would be saved. The engine picks a list's slots
// itself, and gives each to the next prompt as soon as it is free, so nothing could be restored into them or copied out.
func (req *request) worthSplitting() bool {
	return req.Form == placement.PromptList && req.run.storing && !req.outgoing.NoStore && !req.unnamed &&
		slices.ContainsFunc(req.fields["prompt"].Array(), func(p gjson.Result) bool { return len(p.Raw) >= 2*placement.TrivialTokens })
}

// countsEachChoice reports whether the reply counts the one prompt once for each choice, as llama.cpp's own APIs do.
func (req *request) countsEachChoice() bool {
	return req.Form == placement.OnePrompt && req.Tasks > 1 && (req.Infill || req.outgoing.Path == "/completion")
}

// read has the engine tokenize the request, once. It tries again at what could not be told of it, since a copy may have shown that meanwhile.
func (req *request) read(ctx context.Context) error {
	rendered, err := req.render(ctx)
	if known := req.tokens.Load(); err == nil && (known == nil || known.Partial && !req.Ahead) {
		p := req.run.reader.Prompt(ctx, req.mediaNamespace(), rendered)
		req.tokens.Store(&p)
	}
	return err
}

// render is the part of read that asks the engine, and never the store.
func (req *request) render(ctx context.Context) (rendered prompt.Rendering, err error) {
	if err := req.reading.Acquire(ctx, 1); err != nil {
		return rendered, err
	}
	defer req.reading.Release(1)
	if known := req.rendering.Load(); known != nil {
		return *known, nil
	}
	if req.Form == placement.OnePrompt && !req.longerThanAnyContext() {
		if rendered, err = req.run.reader.Render(ctx, req.readerScope(), req.kind, req.outgoing.Body, req.fields); err != nil {
			return rendered, err
		}
	}
	req.rendering.Store(&rendered)
	return rendered, nil
}

func (req *request) readerScope() string { return backend.EngineSalt(req.Scope.Tenant, req.Scope.Salt) }

func (req *request) isRead() bool { return req.tokens.Load() != nil }

func (req *request) mediaNamespace() cache.Namespace {
	return req.run.namespace(slotfile.Form{Fingerprint: req.run.identity.Fingerprint, Variant: prompt.MediaVariant}, req.Scope)
}

// forPlacement is the request with as much of its tokens as is known now.
func (req *request) forPlacement() placement.Request {
	known := req.Request
	known.Partial, known.Oversized = true, req.oversized()
	if p := req.tokens.Load(); p != nil {
		known.Prompt = *p
	} else if g := req.guess.Load(); g != nil {
		known.Tokens, known.Guessed = g.tokens, true
	}
	return known
}

// The engine cuts an infill to fit.
func (req *request) longerThanAnyContext() bool {
	return !req.Infill && cache.PrefixBytes(req.Hashes) > maxTokenBytes*req.run.props.Context
}

// oversized reports whether the engine is all but sure to refuse the request for its length.
func (req *request) oversized() bool {
	rendered := req.rendering.Load()
	return req.longerThanAnyContext() || rendered != nil && rendered.Length() >= req.run.props.Context
}

// task is the body of a task that rekindle runs for the request: it leaves exactly these tokens in a slot.
func (req *request) task(tokens []int32, p placement.Plan) []byte {
	task := client.Fields{"prompt": tokens, "n_predict": 1, "cache_prompt": true}
	if req.lora != nil {
		task["lora"] = req.lora
	}
	return steer(task.Encode(), p)
}
