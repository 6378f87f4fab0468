package bench

import (
	"math"
	"strings"
)

// GuessSizer is for a server that does not count tokens. It fits most tokenizers.
func GuessSizer() Sizer {
	return Sizer{tokensPerWord: float64(len(columns)+1) / float64(len(columns))} // each word, and the full stop
}

// BlockPrompt is like Prompt, but each run of blockTokens tokens has a seed of
// its own, so that prompts share as much text as their seeds share a prefix.
// The last seed also fills whatever the others leave.
func (s Sizer) BlockPrompt(seeds []uint64, blockTokens float64, tokens int) string {
	total := max(1, s.Words(tokens-int(s.overhead)))
	var prompt strings.Builder
	written := 0
	for i, seed := range seeds {
		end := min(total, int(math.Round(float64(i+1)*blockTokens/s.tokensPerWord)))
		if i == len(seeds)-1 {
			end = total
		}
		if end > written {
			// A block takes the sentence up where the last one left it, or short blocks would be all articles.
			skip := written % len(columns)
			prompt.WriteString(Text(seed, skip+end-written)[len(Text(seed, skip)):])
			written = end
		}
	}
	return prompt.String() + question
}
