package wire

import "testing"

// Prefix records outlive a release of rekindle, so a change of the hash would hide every earlier serving.
func TestHashesAreThoseThatStoresHold(t *testing.T) {
	const body = `{"model":"m","cache_salt":"s","chat_template_kwargs":{"a":[1.0,null,true]},"system":[{"type":"text","text":"be\nbrief"}],
		"instructions":"i","input":"\ud83d\ude00","prompt":[1,2],"tools":[{"name":"t","cache_control":{},"schema":{"b":"\"","a":{}}}],
		"messages":[{"content":"caf\u00e9\n","role":"user","name":null},
		{"role":"assistant","tool_calls":[{"id":"1","function":{"name":"t","arguments":"{\"a\":1}"}},{"id":"2"}]}]}`
	for f, want := range map[*Format]uint64{
		Chat: 0x4cc2b7948415cda5, Completions: 0x3aa942cea2b27265, Responses: 0xb685caf2739036e1, Messages: 0x2eba13099f6a848c,
	} {
		r, err := f.Parse([]byte(body), "tenant")
		if err != nil {
			t.Fatal(err)
		}
		if got := r.Hashes[len(r.Hashes)-1].Key; got != want {
			t.Errorf("%s: %#x, want %#x", f.Path, got, want)
		}
	}
}
