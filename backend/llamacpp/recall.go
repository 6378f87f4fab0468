package llamacpp

import (
	"bytes"
	"context"
	"slices"
	"time"

	"rekindle/cache"
)

// A note pairs the latest saved chains with their prompts' last prefix hashes. So a prewarmed slot is recognised
// without tokenizing, as any other memory hit is, and a conversation that comes back is restored without it too.
// A wrong pair would cost a needless restore and hide a better one, so the note holds only while the template renders alike.

const (
	pairBytes = 20
	maxPairs  = 128
)

// pair is the latest save of one conversation.
type pair struct {
	chain, cut   uint64 // the chain's key, and that of its prompt's last prefix hash
	promptTokens int    // the rest of the chain is the reply
}

func (r *run) pairsKey() string { return r.noteKey("pairs") }

func (r *run) pairsStamp() []byte {
	stamp := r.props.template
	if r.props.printsDate {
		stamp += time.Now().Format(time.DateOnly)
	}
	return []byte(digest(stamp))
}

// pairs lists them, newest first.
func (r *run) pairs() (pairs []pair) {
	note, current := bytes.CutPrefix(r.env.Store.History().Note(r.pairsKey()), r.pairsStamp())
	for b := note; current && len(b) >= pairBytes; b = b[pairBytes:] {
		pairs = append(pairs, pair{le.Uint64(b), le.Uint64(b[8:]), int(le.Uint32(b[16:]))})
	}
	return pairs
}

func (r *run) chainKey(h *holding) uint64 {
	return cache.Chain{Namespace: r.namespace(r.saveForms[0], h.scope), Tokens: h.tokens}.Key()
}

// depths maps the key of each prefix hash to how many there are up to it.
func depths(cuts []cache.PrefixHash) map[uint64]int {
	depth := make(map[uint64]int, len(cuts))
	for i, cut := range cuts {
		depth[cut.Key] = i + 1
	}
	return depth
}

// rememberCuts notes a copy of a slot, in place of its conversation's earlier turns.
func (r *run) rememberCuts(h *holding, promptTokens int) {
	if len(h.cuts) == 0 {
		return
	}
	depth := depths(h.cuts)
	others := slices.DeleteFunc(r.pairs(), func(p pair) bool { return depth[p.cut] > 0 })
	latest := pair{r.chainKey(h), h.cuts[len(h.cuts)-1].Key, promptTokens}
	note := r.pairsStamp()
	for _, p := range append([]pair{latest}, others[:min(len(others), maxPairs-1)]...) {
		note = appendWords(le.AppendUint64(le.AppendUint64(note, p.chain), p.cut), uint32(p.promptTokens))
	}
	history := r.env.Store.History()
	history.SetNote(r.pairsKey(), note)
	history.AfterCommit(r.env.Store.ReserveSave())
}

// recallCuts returns the prefix hashes of the prompt that h came from, or none.
func (r *run) recallCuts(h *holding) []cache.PrefixHash {
	key := r.chainKey(h)
	for _, p := range r.pairs() {
		if p.chain != key {
			continue
		}
		for _, record := range r.env.Store.History().Latest(maxPairs) {
			if record.Cuts[len(record.Cuts)-1].Key == p.cut {
				return record.Cuts
			}
		}
	}
	return nil
}

// lastTurn finds the saved turn that req repeats or adds little to, and how many of req's prefix hashes are that turn's.
// A model with state needs req's tokens in any case, to plan its snapshots.
func (r *run) lastTurn(req *request) (turn pair, shared int) {
	if !r.storing || r.stateful() || req.afresh || req.chosenSlot() != anySlot {
		return pair{}, 0
	}
	// Only the tokens show whether the engine will keep to the restored slot, or look among other tenants' prompts in its RAM cache.
	if r.profile.Mixed && (!req.steerable() || !r.ram.off) {
		return pair{}, 0
	}
	depth := depths(req.cuts)
	for _, p := range r.pairs() {
		if depth[p.cut] > shared {
			turn, shared = p, depth[p.cut]
		}
	}
	sharedBytes := cache.PrefixBytes(req.cuts[:shared])
	if cache.PrefixBytes(req.cuts)-sharedBytes > min(nearBytes, sharedBytes) || len(r.env.Store.History().Last(req.cuts)) > shared {
		return pair{}, 0
	}
	return turn, shared
}

// restoreLastTurn restores what lastTurn finds and places req on it, if the engine has next to none of that. Otherwise req must be tokenized.
func (r *run) restoreLastTurn(ctx context.Context, req *request) (placed bool, err error) {
	started := time.Now()
	turn, shared := r.lastTurn(req)
	if shared == 0 {
		return false, nil
	}
	tokens := r.env.Store.TokensOf(r.namespace(r.saveForms[0], req.scope), turn.chain)
	// Of the reply, no more can have come back than req has added.
	added := cache.PrefixBytes(req.cuts) - cache.PrefixBytes(req.cuts[:shared])
	likely := &request{run: r, path: req.path, scope: req.scope, lora: req.lora}
	likely.tokens = tokens[:min(len(tokens), turn.promptTokens+added)]
	if len(likely.tokens) == 0 || likely.text() < len(likely.tokens) {
		return false, nil
	}
	have := r.choose(likely, anySlot).have
	if 2*have > len(likely.tokens) {
		return false, nil
	}
	at := r.spareSlot()
	restored, err := r.restoreIfBetter(ctx, likely, at, have, r.bestSource(req.scope, likely.prompt))
	if !restored {
		return false, err
	}
	req.reuse.Took += time.Since(started)
	held := r.slots[at].held
	if len(held.tokens) < len(likely.tokens) { // a block was damaged
		return false, nil
	}
	held.cuts = req.cuts[:shared]
	r.placeNear(req, at)
	return true, nil
}
