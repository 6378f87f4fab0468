package llamacpp

import (
	"bytes"
	"encoding/binary"
	"slices"
	"time"

	"rekindle/backend/llamacpp/internal/digest"
	"rekindle/backend/llamacpp/internal/placement"
	"rekindle/cache"
)

// A note pairs the latest saved chains with their prompts' last prefix hashes, so that a guess also works after a restart.
// A wrong pair would cost a needless restore and hide a better one, so the note holds only while the template renders alike.

const (
	pairBytes = 20
	maxPairs  = 128
)

var le = binary.LittleEndian

// pair is the latest save of one conversation.
type pair struct {
	chain, hash  uint64 // the chain's key, and that of its prompt's last prefix hash
	promptTokens int    // the rest of the chain is the reply
}

func (r *run) pairNotes() cache.TenantNotes {
	return r.store.History().TenantNotes("llamacpp/pairs", cache.HintNotes)
}

func (r *run) pairsStamp() []byte {
	stamp := r.props.Template
	if r.props.PrintsDate {
		stamp += time.Now().Format(time.DateOnly)
	}
	return []byte(digest.Of(stamp))
}

// pairs lists a tenant's, newest first.
func (r *run) pairs(tenant string) []pair {
	return r.decodePairs(r.pairNotes().Of(tenant).Note(r.model.name()))
}

// latestPrompt is the length of the longest prompt that is some tenant's latest, or 0.
func (r *run) latestPrompt() (tokens int) {
	for name, note := range r.pairNotes().All() {
		if pairs := r.decodePairs(note); name == r.model.name() && len(pairs) > 0 {
			tokens = max(tokens, pairs[0].promptTokens)
		}
	}
	return tokens
}

func (r *run) decodePairs(note []byte) (pairs []pair) {
	note, current := bytes.CutPrefix(note, r.pairsStamp())
	for b := note; current && len(b) >= pairBytes; b = b[pairBytes:] {
		pairs = append(pairs, pair{le.Uint64(b), le.Uint64(b[8:]), int(le.Uint32(b[16:]))})
	}
	return pairs
}

func (r *run) chainKey(h *placement.Holding) uint64 {
	return cache.Chain{Namespace: r.namespace(r.probed.SaveForms()[0], h.Scope), Tokens: h.Tokens}.Key()
}

// depths maps the key of each prefix hash to how many there are up to it.
func depths(hashes []cache.PrefixHash) map[uint64]int {
	depth := make(map[uint64]int, len(hashes))
	for i, hash := range hashes {
		depth[hash.Key] = i + 1
	}
	return depth
}

// rememberHashes notes a copy of a slot, in place of its conversation's earlier turns. The caller holds the gate.
func (r *run) rememberHashes(h *placement.Holding) {
	if len(h.Hashes) == 0 {
		return
	}
	depth := depths(h.Hashes)
	others := slices.DeleteFunc(r.pairs(h.Scope.Tenant), func(p pair) bool { return depth[p.hash] > 0 })
	latest := pair{r.chainKey(h), h.Hashes[len(h.Hashes)-1].Key, h.Prompt}
	note := r.pairsStamp()
	for _, p := range append([]pair{latest}, others[:min(len(others), maxPairs-1)]...) {
		note = le.AppendUint32(le.AppendUint64(le.AppendUint64(note, p.chain), p.hash), uint32(p.promptTokens))
	}
	r.pairNotes().Of(h.Scope.Tenant).SetNote(r.model.name(), note)
	r.store.History().AfterCommit(r.store.ReserveSave())
}

// recallHashes gives h the prefix hashes and the length of the prompt that it came from, if those are known.
func (r *run) recallHashes(h *placement.Holding) {
	key := r.chainKey(h)
	for _, p := range r.pairs(h.Scope.Tenant) {
		if p.chain != key {
			continue
		}
		for _, record := range r.store.History().Latest(maxPairs) {
			if record.Hashes[len(record.Hashes)-1].Key == p.hash {
				h.Hashes, h.Prompt = record.Hashes, min(p.promptTokens, h.Length)
				return
			}
		}
	}
}

// storedTurn finds the latest saved turn that a prompt begins with, and how many of the prompt's hashes are that turn's.
func (r *run) storedTurn(tenant string, hashes []cache.PrefixHash) (turn pair, shared int) {
	depth := depths(hashes)
	for _, p := range r.pairs(tenant) {
		if depth[p.hash] > shared {
			turn, shared = p, depth[p.hash]
		}
	}
	return turn, shared
}
