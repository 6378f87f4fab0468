package plugin

import (
	"slices"
	"testing"

	"rekindle/backend"
)

func TestARequestTellsItsTokensUnlessItIsABatch(t *testing.T) {
	b, p := connected(t, bedOptions{})
	active := b.begin(backend.Request{})
	var source backend.ActiveRequest = active
	p.match(active, prompt(0, 2), 0)
	equal(t, "one prompt's tokens are known", slices.Equal(source.PromptTokens(), prompt(0, 2)), true)
	p.match(active, prompt(1, 2), 0)
	equal(t, "the tokens of a batch", len(source.PromptTokens()), 0)
}
