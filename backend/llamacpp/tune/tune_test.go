package tune

import (
	"strings"
	"testing"

	"rekindle/backend/tuning"
)

func TestPerplexityRunsBesideTheServerWithItsKVTypeAndNoneOfItsOwnFlags(t *testing.T) {
	s := tuning.Setup{Program: "./llama-server", Model: "m.gguf", Context: 4096, KV: tuning.KV{K: 8, V: 4}, SlotDir: "s", Flags: []string{"-np", "2", "--jinja", "-ngl", "9"}}
	if got := strings.Join(perplexityCommand(s, "t"), " "); got != "./llama-perplexity -f t -c 256 -b 256 -m m.gguf -ctk q8_0 -ctv q4_0 -ngl 9" {
		t.Error(got)
	}
	config, _ := configure(s)
	if got := strings.Join(config.Command, " "); !strings.HasSuffix(got, "--slot-save-path s -c 4096 -m m.gguf -ctk q8_0 -ctv q4_0 -np 2 --jinja -ngl 9") {
		t.Error(got)
	}
}
