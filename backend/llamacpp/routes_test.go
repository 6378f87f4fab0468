package llamacpp

import "testing"

func TestEveryPathTakesASlotButThoseKnownNotTo(t *testing.T) {
	for path, want := range map[string]bool{
		"/v1/embeddings": true, "/rerank": true, "/v1/audio/transcriptions": true, "/api/chat": true, "/predict": true, "/of/a/later/build": true,
		"/tokenize": false, "/v1/messages/count_tokens": false, "/slots/0": false, "/models/load": false, "/v1/chat/completions/control": false,
	} {
		if got := Engine.TakesSlot(path); got != want {
			t.Errorf("%s: %t", path, got)
		}
	}
}
