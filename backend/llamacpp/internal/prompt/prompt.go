// Package prompt tells which tokens llama-server will make of a request, and where its parts begin and end.
// It asks the engine's own template and tokenizer.
//
// Invariant: where it cannot tell, it gives fewer tokens and marks the prompt as partial.
package prompt

import (
	"slices"

	"rekindle/cache"
)

// Prompt is a run of tokens. The positions of an image or a sound hold negative numbers that stand for its content.
type Prompt struct {
	Tokens []int32
	Media  []Chunk
	// Partial means that the request goes on with positions that are not known, such as those of an image not seen before.
	Partial bool
}

// Whole shortens a prefix that ends within a chunk, which the engine takes or leaves as one.
func (p Prompt) Whole(n int) int {
	for _, m := range p.Media {
		if m.At < n && n < m.At+m.Tokens {
			return m.At
		}
	}
	return n
}

// First is the prompt of the first n tokens.
func (p Prompt) First(n int) Prompt {
	media := p.Media
	for len(media) > 0 && media[len(media)-1].At >= n {
		media = media[:len(media)-1]
	}
	return Prompt{Tokens: p.Tokens[:n], Media: media}
}

// Resumable is the furthest that a state can be resumed from: the engine must have a token left to compute.
func (p Prompt) Resumable() int {
	if p.Partial {
		return len(p.Tokens)
	}
	return p.Whole(max(len(p.Tokens)-1, 0))
}

// Text is how many tokens come before any media.
func (p Prompt) Text() int {
	if at := slices.IndexFunc(p.Tokens, func(token int32) bool { return token < 0 }); at >= 0 {
		return at
	}
	return len(p.Tokens)
}

// Explains reports whether a slot's content can have come from p. counted is the engine's count of the prompt, or -1.
func (p Prompt) Explains(made Prompt, counted int) bool {
	shared := cache.SharedTokens(p.Tokens, made.Tokens)
	return p.Tokens != nil && shared == min(len(p.Tokens), len(made.Tokens)) && (p.Partial || counted < 0 || counted == len(p.Tokens))
}
