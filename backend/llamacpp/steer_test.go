package llamacpp

import (
	"encoding/json"
	"testing"

	"rekindle/backend/llamacpp/internal/placement"
)

// encoding/json reads a repeated or escaped name as the engine does: the last one counts.
func FuzzNoFieldOfTheClientsOverridesThePlan(f *testing.F) {
	for _, body := range []string{`{}`, " { }\n", `{"cache_prompt":true,"id_slot":0}`, `{"cache\u005fprompt":true,"cache_prompt":true,"a":{"b":"}"}}`} {
		f.Add([]byte(body))
	}
	f.Fuzz(func(t *testing.T, body []byte) {
		var fields map[string]json.RawMessage
		if json.Unmarshal(body, &fields) != nil || fields == nil {
			return
		}
		sent := steer(body, placement.Plan{Slot: 2})
		if err := json.Unmarshal(sent, &fields); err != nil || string(fields["cache_prompt"]) != "false" || string(fields["id_slot"]) != "2" {
			t.Errorf("%s is sent as %s", body, sent)
		}
	})
}
