package llamacpp

import (
	"testing"

	"rekindle/backend"
	"rekindle/backend/llamacpp/internal/placement"
)

func TestRequestsShareKVOnlyAtTheSameAdapterScales(t *testing.T) {
	r := &run{storing: true, adapters: `[{"id":0,"scale":1},{"id":1,"scale":0},{"id":2,"scale":0,"alora_invocation_tokens":[7]}]`}
	turnOf := func(body string) *request {
		return newRequest(r, backend.Request{Path: "/v1/chat/completions", Body: []byte(body)}, nil)
	}
	seen := map[placement.Scope]bool{}
	for _, alike := range [][]string{
		{`{}`, `{"lora":[]}`, `{"lora":[{"id":0,"scale":1.0}]}`},
		{`{"lora":[{"id":1,"scale":1}]}`, `{"lora":[{"id":0,"scale":1}],"lora":[{"scale":1,"id":1},{"id":0,"scale":0}]}`},
		{`{"lora":[{"id":1,"scale":0.5}]}`},
	} {
		first := turnOf(alike[0]).Scope
		for _, body := range alike {
			if got := turnOf(body); got.Scope != first || seen[first] || !got.store {
				t.Errorf("%s has the scope %v, and is stored: %v", body, got.Scope, got.store)
			}
		}
		seen[first] = true
	}
	for _, body := range []string{`{"lora":[{"id":2,"scale":1}]}`, `{"lora":[{"id":true,"scale":1}]}`, `{"extra_params":{"lora":[]}}`} {
		if got := turnOf(body); got.store || seen[got.Scope] {
			t.Errorf("%s is not kept apart", body)
		}
	}
}
