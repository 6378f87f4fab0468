package llamacpp

import (
	"testing"

	"rekindle/backend"
)

func TestRequestsShareKVOnlyAtTheSameAdapterScales(t *testing.T) {
	r := &run{storing: true, adapters: `[{"id":0,"scale":1},{"id":1,"scale":0},{"id":2,"scale":0,"alora_invocation_tokens":[7]}]`}
	turnOf := func(path, body string) *request {
		return newRequest(r, &backend.Request{Path: path, Body: []byte(body)})
	}
	seen := map[scope]bool{}
	for _, alike := range [][]string{
		{`{}`, `{"lora":[]}`, `{"lora":[{"id":0,"scale":1.0}]}`},
		{`{"lora":[{"id":1,"scale":1}]}`, `{"lora":[{"id":0,"scale":1}],"lora":[{"scale":1,"id":1},{"id":0,"scale":0}]}`},
		{`{"lora":[{"id":1,"scale":0.5}]}`},
	} {
		first := turnOf(pathResponses, alike[0]).scope
		for _, body := range alike {
			if got := turnOf(pathResponses, body); got.scope != first || seen[first] || !got.store {
				t.Errorf("%s has the scope %v, and is stored: %v", body, got.scope, got.store)
			}
		}
		seen[first] = true
	}
	if got := turnOf(pathMessages, `{"lora":[{"id":1,"scale":1}]}`).scope; got != (scope{}) {
		t.Errorf("a route that ignores the field has the scope %v", got)
	}
	for _, body := range []string{`{"lora":[{"id":2,"scale":1}]}`, `{"lora":[{"id":true,"scale":1}]}`, `{"extra_params":{"lora":[]}}`} {
		if got := turnOf(pathResponses, body); got.store || seen[got.scope] {
			t.Errorf("%s is not kept apart", body)
		}
	}
}
