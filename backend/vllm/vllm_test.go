package vllm

import (
	"encoding/json"
	"reflect"
	"testing"

	"rekindle/backend"
	"rekindle/backend/plugin"
)

func TestAnEngineWithoutTheConnectorGetsTheSaltAndTheClientsOwnTransferParams(t *testing.T) {
	req := &backend.Request{Body: []byte(`{"cache_salt":"own","kv_transfer_params":{"x":1}}`)}
	dialect{}.Tag(req, plugin.Ticket{Salt: "derived"})
	if want := `{"kv_transfer_params":{"x":1},"cache_salt":"derived"}`; string(req.Body) != want {
		t.Errorf("got %s, want %s", req.Body, want)
	}
}

func TestNoBodyKeepsItsOwnSaltOrTicket(t *testing.T) {
	const ours = `"cache_salt":"derived","kv_transfer_params":{"rekindle":{"id":"1","salt":"derived"}`
	for body, want := range map[string]string{
		` { } `:                               `{` + ours + `}}`,
		`{"n":1.0,"cache_salt":"own"}` + "\n": `{"n":1.0,` + ours + `}}`,
		`{"cache_salt":"a","cache_salt":"b","cache\u005fsalt":"c"}`:      `{` + ours + `}}`,
		`{"kv_transfer_params":{"rekindle":{"errand":"forget"},"x":[]}}`: `{` + ours + `,"x":[]}}`,
		`{"uuid":"name"}`: `{"uuid":"name",` + ours + `,"rekindle_named_media":true}}`,
		`{"kv_transfer_params":"text","prompt":"{"}`: `{"prompt":"{",` + ours + `}}`,
	} {
		req := &backend.Request{Body: []byte(body)}
		dialect{}.Tag(req, plugin.Ticket{ID: "1", Salt: "derived"})
		// Like vLLM, encoding/json takes the last of a repeated key.
		var got, wanted any
		if err := json.Unmarshal([]byte(want), &wanted); err != nil {
			t.Fatal(err)
		}
		if err := json.Unmarshal(req.Body, &got); err != nil || !reflect.DeepEqual(got, wanted) {
			t.Errorf("%s became %s, want %s", body, req.Body, want)
		}
	}
}
