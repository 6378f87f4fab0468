package prompt

import (
	"context"
	"crypto/sha256"
	"fmt"
	"slices"
	"strings"
	"sync"
	"unicode/utf8"

	"rekindle/backend/llamacpp/internal/client"
)

// The engine first cuts a text at its control tokens, and then tokenizes each part by itself. So the tokens
// before a control token do not depend on the text after it, and a conversation's earlier messages need not be sent again.

const (
	// A shorter text is tokenized whole, which takes no longer than finding a separator.
	minSplitBytes = 4 << 10
	// maxSpecialBytes is more than any special token's text. A longer token that overlaps a separator
	// is matched in its place, so this much of the known text is sent again, where that would show.
	maxSpecialBytes = 256
	maxKeptTokens   = 4 << 20
	partOverhead    = 32 // what a part's entry costs, in tokens
)

// separator is a control token at which texts are split, such as the one that opens each message.
type separator = client.Piece

// parts keeps the tokens from each separator to the next, under a hash of their scope and all the text up to there.
// It begins anew when it is full.
type parts struct {
	mu         sync.Mutex
	separators map[string]separator // by scope
	tokens     map[[sha256.Size]byte][]int32
	size       int
}

// Forget drops the tokens that are kept of earlier prompts.
func (r *Reader) Forget() {
	r.parts.mu.Lock()
	defer r.parts.mu.Unlock()
	r.parts.separators, r.parts.tokens, r.parts.size = nil, nil, 0
}

// tokenize gives what the engine makes of the whole text. Only texts of one scope
// spare each other work, or the time that it takes would tell of another's prompts.
func (r *Reader) tokenize(ctx context.Context, scope, text string, first bool) ([]int32, error) {
	sep, err := r.separatorOf(ctx, scope, text)
	if err != nil {
		return nil, err
	}
	if sep.Text == "" {
		return r.Server.Tokenize(ctx, text, first)
	}
	offsets, keys := split(fmt.Sprintf("%q %q %t", scope, sep.Text, first), text, sep.Text)
	known, count := r.parts.leading(keys)
	from := 0
	if count > 0 {
		from = runeStart(text, offsets[count-1]-maxSpecialBytes)
	}
	tokens, err := r.Server.Tokenize(ctx, text[from:], first)
	if err != nil {
		return nil, err
	}
	skipped, _ := slices.BinarySearch(offsets, from)
	places := placesOf(tokens, sep.ID)
	if len(places) != len(offsets)-skipped { // some separator in the text did not become its token
		if from == 0 {
			return tokens, nil
		}
		return r.Server.Tokenize(ctx, text, first)
	}
	if count > 0 {
		tokens = append(known, tokens[places[count-1-skipped]:]...)
	}
	r.parts.keep(scope, sep, keys, tokens)
	return tokens, nil
}

// separatorOf gives the scope's separator if the text has it, or else the text's most frequent among
// the control tokens near its end, where a template opens the reply. It is empty if there is none.
func (r *Reader) separatorOf(ctx context.Context, scope, text string) (separator, error) {
	if len(text) < minSplitBytes {
		return separator{}, nil
	}
	r.parts.mu.Lock()
	sep, known := r.parts.separators[scope]
	r.parts.mu.Unlock()
	if known && strings.Contains(text, sep.Text) {
		return sep, nil
	}
	end := text[runeStart(text, len(text)-maxSpecialBytes):]
	if !strings.ContainsAny(end, "<[") {
		return separator{}, nil
	}
	pieces, err := r.Server.Pieces(ctx, end)
	sep, most := separator{}, 0
	for _, piece := range pieces {
		if len(piece.Text) > 2 && strings.ContainsAny(piece.Text[:1], "<[") && strings.ContainsAny(piece.Text[len(piece.Text)-1:], ">]") {
			if count := strings.Count(text, piece.Text); count > most {
				sep, most = piece, count
			}
		}
	}
	if err != nil || most == 0 {
		return separator{}, err
	}
	// Only a control token is read in another way when special tokens are off.
	special, err := r.Server.Tokenize(ctx, sep.Text, false)
	if err != nil || !slices.Equal(special, []int32{sep.ID}) {
		return separator{}, err
	}
	plain, err := r.Server.TokenizePlain(ctx, sep.Text)
	if err != nil || slices.Contains(plain, sep.ID) {
		return separator{}, err
	}
	return sep, nil
}

// split finds each separator in a text, and hashes the text before it.
func split(seed, text, sep string) (offsets []int, keys [][sha256.Size]byte) {
	key, from := sha256.Sum256([]byte(seed)), 0
	for next := 0; ; next = from + len(sep) {
		found := strings.Index(text[next:], sep)
		if found < 0 {
			return offsets, keys
		}
		key = sha256.Sum256(append(key[:], text[from:next+found]...))
		from = next + found
		offsets, keys = append(offsets, from), append(keys, key)
	}
}

func placesOf(tokens []int32, id int32) (places []int) {
	for at, token := range tokens {
		if token == id {
			places = append(places, at)
		}
	}
	return places
}

func runeStart(text string, at int) int {
	for at > 0 && !utf8.RuneStart(text[at]) {
		at--
	}
	return max(at, 0)
}

// leading joins the parts up to the first that is not kept.
func (p *parts) leading(keys [][sha256.Size]byte) (tokens []int32, count int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, key := range keys {
		part, kept := p.tokens[key]
		if !kept {
			break
		}
		tokens, count = append(tokens, part...), count+1
	}
	return tokens, count
}

// keep takes a text's tokens, which have one separator for each key.
func (p *parts) keep(scope string, sep separator, keys [][sha256.Size]byte, tokens []int32) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.tokens == nil || p.size > maxKeptTokens {
		p.separators, p.tokens, p.size = map[string]separator{}, map[[sha256.Size]byte][]int32{}, 0
	}
	p.separators[scope] = sep
	from := 0
	for i, to := range placesOf(tokens, sep.ID) {
		if _, kept := p.tokens[keys[i]]; !kept {
			p.tokens[keys[i]] = slices.Clone(tokens[from:to])
			p.size += to - from + partOverhead
		}
		from = to
	}
}
