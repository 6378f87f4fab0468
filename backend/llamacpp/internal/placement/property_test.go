package placement

import (
	"math/rand/v2"
	"slices"
	"testing"

	"rekindle/cache"
)

// kv is some tokens' tensors, and who had them computed.
type kv struct {
	owner  Scope
	tokens []int32
}

// world is a model of llama-server, which knows no scopes, beside what placement is told of it.
type world struct {
	*testing.T
	random *rand.Rand
	State
	slots, ramCache, store []kv
	tier                   []*Holding
	first                  *Scope
	reused, restored       int
}

// pick is the engine's choice for a task that names no slot: the most similar, or else the least recently used.
func (w *world) pick(tokens []int32) (at int) {
	at, most := w.Idle()[w.random.IntN(len(w.Idle()))], int(w.Similarity*float64(len(tokens)))
	for _, idle := range w.Idle() {
		if shared := cache.SharedTokens(w.slots[idle].tokens, tokens); shared > most {
			at, most = idle, shared
		}
	}
	return at
}

// lookInRAMCache swaps a slot for an entry that is better both in how much of it is kept and in how much it gives.
func (w *world) lookInRAMCache(at int, tokens []int32) {
	score := func(c kv) (kept float64, shared int) {
		shared = cache.SharedTokens(c.tokens, tokens)
		return float64(shared) / float64(max(len(c.tokens), 1)), shared
	}
	kept, shared := score(w.slots[at])
	if kept >= 0.5 && float64(shared) > w.Similarity*float64(len(tokens)) {
		return
	}
	w.ramCache = append(w.ramCache, w.slots[at])
	for _, entry := range w.ramCache {
		if k, s := score(entry); k >= 0.25 && k > kept && s > shared {
			w.slots[at], kept, shared = entry, k, s
		}
	}
}

func (w *world) empty(at int, by string) {
	if s := w.Slots[at]; s.Unsaved || s.Busy {
		w.Fatalf("%s destroys slot %d: %+v", by, at, s)
	}
	w.slots[at], w.Slots[at] = kv{}, Slot{}
}

func (w *world) copyOut(at int) {
	s, c := &w.Slots[at], w.slots[at]
	s.Holding = w.Copied(s.Holding, c.tokens, s.Holding.Checkpoints, 0, 0)
	s.Unsaved, s.Due, s.Kept = false, false, InStore
	if w.store = append(w.store, c); w.random.IntN(2) == 0 && w.Reloaded(s.Holding) != nil {
		s.Kept, w.tier = InMemory, append(w.tier, w.Reloaded(s.Holding))
	}
}

func (w *world) sources(req Request) Sources {
	sources := Sources{WorthLoading: always, Whole: w.tier} // placement must pass over other scopes' by itself
	for _, c := range w.store {
		if c.owner == req.Scope {
			sources.Prefix = max(sources.Prefix, min(cache.SharedTokens(c.tokens, req.Tokens), len(req.Tokens)-1))
		}
	}
	return sources
}

func (w *world) launch(p Plan, req Request, tokens []int32) {
	at := p.Slot
	if at == NoSlot {
		at = w.pick(tokens)
	}
	if s := w.Slots[at]; s.Unsaved && cache.SharedTokens(w.slots[at].tokens, tokens) >= s.Holding.Prompt-1 && w.slots[at].owner == req.Scope {
		w.Slots[at].Unsaved = false // the new turn's copy will hold it
	}
	if w.RAMCache && req.Form != Embedding {
		w.lookInRAMCache(at, tokens)
	}
	heedsPlan := req.Form == OnePrompt || req.Form == PromptList
	if shared := cache.SharedTokens(w.slots[at].tokens, tokens); shared > 0 && (p.Reuse || !heedsPlan) {
		if w.reused++; w.slots[at].owner != req.Scope {
			w.Fatalf("%v reuses %d tokens of %v, by %+v", req.Scope, shared, w.slots[at].owner, p)
		}
	}
	w.empty(at, "a launch")
	if w.ClearsIdle {
		for _, idle := range w.Idle() {
			w.ramCache = append(w.ramCache, w.slots[idle])
			w.empty(idle, "the clearing of idle slots")
		}
	}
	w.RAMCacheUsed = w.RAMCacheUsed || p.UsesRAMCache
	w.slots[at] = kv{req.Scope, slices.Concat(tokens, text(9, w.random.IntN(3)*20))}
	w.Slots[at] = Slot{Unknown: len(w.slots[at].tokens)}
	if req.Form == OnePrompt {
		h := w.After(p.From, req, len(tokens), len(w.slots[at].tokens))
		w.Slots[at] = Slot{Holding: h, Unsaved: true, Busy: true, Phase: Phase(w.random.IntN(3)), Due: w.random.IntN(5) == 0}
	}
}

// serve carries out plans until the request is sent. Placement sees only the first known of its tokens.
func (w *world) serve(req Request, known int) {
	if w.first == nil {
		w.first = &req.Scope
	}
	w.MultiScope = w.MultiScope || *w.first != req.Scope
	tokens := req.Tokens
	req.Tokens, req.Partial = tokens[:known], known < len(tokens)
	for range 50 {
		p := w.Place(req, w.sources(req))
		for _, at := range p.Erase {
			w.empty(at, "an erase")
		}
		switch p.Action {
		case Wait, Follow:
			w.Slots[w.random.IntN(len(w.Slots))].Busy = false
		case Copy:
			for _, at := range p.Copy {
				w.copyOut(at)
			}
		case Restore:
			h := p.Whole
			if h == nil {
				h = w.Built(req.Scope, req.Tokens[:p.Prefix])
			}
			w.empty(p.Slot, "a restore")
			w.slots[p.Slot], w.Slots[p.Slot] = kv{h.Scope, h.Tokens}, Slot{Holding: h, Kept: InStore}
			w.restored++
		case Launch:
			w.launch(p, req, tokens)
			return
		case Refuse, Tokenize:
			return
		}
	}
	w.Fatalf("the request is never sent: %+v", w.Place(req, w.sources(req)))
}

// Every scope draws on the same texts, so each could gain from the others' KV.
func TestNoSequenceOfRequestsReusesAnotherScopesTokensOrDestroysAnUnsavedTurn(t *testing.T) {
	scopes := []Scope{{}, {Tenant: "a"}, {Tenant: "a", Salt: "s"}, {Tenant: "b"}}
	reused, restored := 0, 0
	for seed := range uint64(400) {
		random := rand.New(rand.NewPCG(seed, 1))
		chance := func(in int) bool { return random.IntN(in) == 0 }
		e := Engine{Context: 100_000, Batch: 2048, MicroBatch: 512, CanCopy: true, RAMCache: !chance(3), Similarity: []float64{0.1, 0.5, 0.9}[random.IntN(3)]}
		e.ClearsIdle, e.SimilarityKnown, e.Stateful = e.RAMCache && chance(2), !chance(4), chance(3)
		e.Checkpoints = e.Stateful
		slots := 1 + random.IntN(4)
		w := &world{T: t, random: random, State: State{Engine: e, Slots: make([]Slot, slots)}, slots: make([]kv, slots)}
		said, inUse := [][]int32{nil}, scopes[:1+random.IntN(len(scopes))]
		for range 60 {
			start := said[random.IntN(len(said))]
			if chance(3) {
				start = start[:random.IntN(len(start)+1)]
			}
			req := asks("", start, text(random.IntN(4), 1+random.IntN(300)))
			req.Scope = inUse[random.IntN(len(inUse))]
			known := len(req.Tokens)
			switch random.IntN(10) {
			case 0: // an image follows
				known = random.IntN(known)
			case 1:
				req.Slot = random.IntN(slots)
			case 2:
				req.Form, known = Form(1+random.IntN(3)), 0
			}
			said = append(said, req.Tokens, slices.Concat(req.Tokens, text(9, 20)))
			w.serve(req, known)
			for at := range w.Slots {
				w.Slots[at].Busy = w.Slots[at].Busy && chance(2)
			}
		}
		reused, restored = reused+w.reused, restored+w.restored
	}
	if reused < 1000 || restored < 1000 {
		t.Errorf("only %d requests reused tokens and %d were restored, so little was shown", reused, restored)
	}
}
