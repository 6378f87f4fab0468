//go:build e2e

package e2e

import (
	"encoding/json"
	"testing"

	"rekindle/backend"
	"rekindle/proxy"
	"rekindle/proxy/stats"
)

// statsAt reads the figures of the proxy at any address.
func statsAt(t testing.TB, url string) (all proxy.Stats) {
	t.Helper()
	client := backend.NewClient(url, "")
	defer client.Close()
	body, err := client.Get(t.Context(), "/stats")
	must(t, err)
	must(t, json.Unmarshal(body, &all))
	return all
}

// proveUnstreamedTimings is a step of each engine's tests. text gives a new prompt of some tokens.
func proveUnstreamedTimings(t *testing.T, url, model string, text func(uint64, int) string, moreAPIs ...string) {
	t.Helper()
	for i, api := range append([]string{chatAPI, "/v1/completions", responsesAPI, messagesAPI}, moreAPIs...) {
		prompt := text(uint64(900+i), 300)
		body := object{"prompt": prompt}
		switch api {
		case chatAPI, messagesAPI:
			body = object{"messages": userSays(prompt)}
		case responsesAPI:
			body = object{"input": prompt, "max_output_tokens": 8}
		}
		body["model"] = model
		post(t, url, api, body)
		got := statsAt(t, url).Recent[0]
		if got.State != stats.Cold || got.Prefill <= 0 || got.Prefill > got.TTFT || got.TTFT > got.Total || got.CompletionTokens > 1 && got.TTFT == got.Total {
			t.Errorf("%s is recorded as %+v", api, got)
		}
	}
}
