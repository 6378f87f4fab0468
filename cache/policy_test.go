package cache

import (
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"rekindle/cache/evict"
)

// Six conversations take turns in a store with room for three, so LRU always evicts the one that comes next.
func TestTheDefaultPolicyKeepsPartOfALoopAlsoAfterARestart(t *testing.T) {
	const conversations, rounds, blockBytes = 6, 12, 10_000
	for policy, enough := range map[string]func(share float64) bool{
		evict.LRU: func(share float64) bool { return share < 0.1 },
		"":        func(share float64) bool { return share > 0.3 },
	} {
		synctest.Test(t, func(t *testing.T) {
			s := open(t, Options{Dir: memoryDir(t), Eviction: policy, Quotas: map[string]int64{"": 3 * 20 * blockBytes}})
			hits, total := 0, 0
			for round := range rounds {
				if round == rounds-2 {
					s, hits, total = reopen(t, s), 0, 0
				}
				for c := range conversations {
					whole := newPrompt(c, 4*(8+round), blockBytes)
					prompt := Chain{Namespace: whole.Namespace, BlockTokens: whole.BlockTokens, Tokens: whole.Tokens[:len(whole.Tokens)-2]}
					hits, total = hits+s.Match(whole.Chain).Tokens, total+len(whole.Tokens)
					request := ForRequest(ctx, fmt.Sprint(round, "/", c))
					for _, chain := range []Chain{prompt, whole.Chain} { // the second is the prefill of the next turn
						must(t, s.Save(request, chain, func(int) ([]byte, error) { return make([]byte, blockBytes), nil }))
						time.Sleep(2 * time.Second)
					}
				}
			}
			checkWhole(t, s)
			t.Logf("policy %q: %d of %d tokens", policy, hits, total)
			if !enough(float64(hits) / float64(total)) {
				t.Errorf("policy %q served %d of %d tokens after the restart", policy, hits, total)
			}
		})
	}
}
