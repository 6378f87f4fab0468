package placement

import (
	"slices"

	"rekindle/backend/internal/cost"
	"rekindle/cache"
)

// Holding is the content of a slot, or of a copy of one. It is never changed once it is in use.
type Holding struct {
	Scope  Scope
	Tokens []int32 // the leading ones that are known; a reply's are known only from a copy
	Length int     // of all that it holds
	Prompt int     // how many of those are the prompt
	Hashes []cache.PrefixHash
	Infill bool
	// Restored means that it came from the store, and no request has used it yet.
	Restored bool
	// Recomputed means that it was computed from stored tokens, and no request has used it yet.
	Recomputed bool
	// Replaces is the reply in whose place this was computed ahead. Only the next turn shows which of the two it begins with.
	Replaces *Holding

	// Of a model with state.
	Checkpoints []int
	Shortest    int  // the shortest prefix that the live state can be cut back to
	Adopted     bool // it was in the engine before rekindle, so where it was last loaded is not known
	// CheckpointsSuffice means that the engine's own checkpoints are all that its next turn needs.
	CheckpointsSuffice bool
}

// ContinuedBy reports whether a prompt's text begins with all of the text that h came from.
func (h *Holding) ContinuedBy(hashes []cache.PrefixHash) bool {
	return len(h.Hashes) > 0 && cache.SharedHashes(h.Hashes, hashes) == len(h.Hashes)
}

// ExtendedBy reports whether req is a later turn of h's conversation, whose copy will hold all that is of use in h.
// A template that moves the tools, or drops earlier reasoning, makes turns that continue the text but not the tokens.
func (h *Holding) ExtendedBy(req Request) bool {
	if h == nil || h.Scope != req.Scope {
		return false
	}
	shared, known := cache.SharedTokens(h.Tokens, req.Tokens), min(len(h.Tokens), h.Prompt)
	switch {
	case h.Infill && req.Infill: // each keystroke makes the text at the cursor worthless
		return 2*shared >= h.Prompt
	case !req.Partial && len(req.Tokens) <= h.Prompt && h.Length-h.Prompt > cost.MinGain:
		return false // the same prompt again, perhaps from another user, while the first still needs its reply
	case h.ContinuedBy(req.Hashes): // a template may end a prompt with words that the history does not repeat
		return shared >= known-cache.DefaultBlockTokens
	}
	return shared > 0 && shared >= h.Prompt-1 // the last token may merge with the text after it
}

// CheckpointBy is the last checkpoint within the first n tokens, or 0.
func (h *Holding) CheckpointBy(n int) (last int) {
	for _, at := range h.Checkpoints {
		if at <= n {
			last = max(last, at)
		}
	}
	return last
}

// Usable is how many of req's tokens a holding is expected to spare the engine.
func (e Engine) Usable(h *Holding, req Request) int {
	if h == nil || h.Scope != req.Scope {
		return 0
	}
	shared := req.Whole(cache.SharedTokens(h.Tokens, req.Tokens))
	if req.Partial && shared == len(req.Tokens) && len(h.Hashes) > 0 {
		// Only the engine sees the rest, such as an image that it fetches. The text shows about how much of that it has.
		sharedBytes := cache.PrefixBytes(h.Hashes[:cache.SharedHashes(h.Hashes, req.Hashes)])
		shared = max(shared, h.Prompt*sharedBytes/max(cache.PrefixBytes(h.Hashes), 1))
	} else if e.Stateful {
		shared = min(shared, req.Resumable())
	}
	if !e.Stateful || shared >= h.Shortest {
		return shared
	}
	return h.CheckpointBy(shared)
}

// cutsBlindly is true of --swa-full. The engine then keeps no checkpoints and cuts
// any slot back, also one that came from a file with the last window alone.
func (e Engine) cutsBlindly() bool { return e.Window > 0 && !e.Checkpoints }

// misleads reports whether the engine would take h's window for whole though rows of it are missing.
func (e Engine) misleads(h *Holding, req Request) bool {
	if !e.cutsBlindly() {
		return false
	}
	if h == nil || len(h.Tokens) == 0 {
		return true
	}
	shared := min(cache.SharedTokens(h.Tokens, req.Tokens), req.Resumable())
	return shared < h.Shortest && h.Shortest > e.Window && (h.Adopted || shared > h.Shortest-e.Window)
}

// mostlyKept reports whether req begins with at least half of h.
func mostlyKept(h *Holding, req Request) bool {
	return h != nil && h.Length > 0 && 2*cache.SharedTokens(h.Tokens, req.Tokens) >= h.Length
}

// usesAsItIs is the engine's test for starting on a slot that it was given without turning to its RAM cache.
func (e Engine) usesAsItIs(h *Holding, req Request) bool {
	return mostlyKept(h, req) && float64(cache.SharedTokens(h.Tokens, req.Tokens)-1) > e.Similarity*float64(len(req.Tokens))
}

// provesOwn reports whether the tokens show that the engine will start from h and from nothing in its RAM cache.
// Where it does look there, it takes only an entry of which the prompt keeps a larger share than it keeps of the slot.
func (e Engine) provesOwn(h *Holding, req Request) bool {
	if h == nil || req.Guessed {
		return false
	}
	wholly := h.Length > 0 && cache.SharedTokens(h.Tokens, req.Tokens) == h.Length
	return wholly || e.SimilarityKnown && !req.Partial && e.usesAsItIs(h, req)
}

// After is what req is expected to leave in a slot that held from, until a copy tells better.
// promptTokens and length are the engine's counts, if it gave any.
func (e Engine) After(from *Holding, req Request, promptTokens, length int) *Holding {
	h := &Holding{Scope: req.Scope, Hashes: req.Hashes, Tokens: req.Tokens, Infill: req.Infill, Recomputed: req.Recomputes, Prompt: max(promptTokens, len(req.Tokens))}
	h.Length = max(length, h.Prompt)
	resumed := e.Usable(from, req)
	if resumed > 0 {
		shared := cache.SharedTokens(from.Tokens, req.Tokens)
		h.Checkpoints = slices.DeleteFunc(slices.Clone(from.Checkpoints), func(at int) bool { return at > shared })
		h.Adopted = from.Adopted
	}
	for _, at := range e.OwnCheckpoints(req, h.Prompt) {
		if at >= resumed {
			h.Checkpoints = append(h.Checkpoints, at)
		}
	}
	// Recurrent state does not go back at all, but the next turn is expected to repeat the reply.
	// A window's cache has room for a batch more than the window.
	switch h.Shortest = h.Prompt; {
	case !e.Sliding:
	case !e.cutsBlindly():
		h.Shortest -= e.MicroBatch
	case resumed > 0: // it keeps every row, from where it was loaded on
		h.Shortest = from.Shortest
	default:
		h.Shortest = 0
	}
	return h
}

// OwnCheckpoints is where the engine takes checkpoints near the end of a prompt.
func (e Engine) OwnCheckpoints(req Request, tokens int) []int {
	const margin = 4
	if !e.Stateful || e.cutsBlindly() || req.Infill {
		return nil
	}
	return []int{tokens - min(e.Batch, e.MicroBatch+margin), tokens - margin}
}

// Copied corrects what was expected by what a copy of the slot shows. At its last
// checkpoint, the engine's window held the positions from oldest up to next.
func (e Engine) Copied(expected *Holding, tokens []int32, checkpoints []int, oldest, next int) *Holding {
	h := *expected
	h.Tokens, h.Length, h.Prompt = tokens, len(tokens), min(h.Prompt, len(tokens))
	if e.Checkpoints {
		h.Checkpoints = checkpoints
	}
	switch {
	case !e.Sliding:
		h.Shortest = h.Length
	case !e.cutsBlindly():
		h.Shortest = h.Length - max(next-oldest-e.Window, e.MicroBatch)
	}
	if e.Window > 0 {
		h.Shortest = max(h.Shortest, oldest+e.Window)
	}
	return &h
}

// Reloaded is what a slot holds once a whole copy of h has gone back in. It is nil where building a prefix does better.
func (e Engine) Reloaded(h *Holding) *Holding {
	if e.Stateful && !e.Checkpoints {
		return nil
	}
	again := *h
	if e.Window > 0 {
		again.Shortest = h.Length + 1 // the engine does not trust a window that came from a file
	}
	return &again
}

// Built is what a slot holds that was built with these tokens.
func (e Engine) Built(scope Scope, tokens []int32) *Holding {
	h := &Holding{Scope: scope, Tokens: tokens, Length: len(tokens), Prompt: len(tokens), Shortest: len(tokens)}
	if e.Window > 0 && e.Checkpoints {
		h.Checkpoints = []int{len(tokens)}
	}
	return h
}
