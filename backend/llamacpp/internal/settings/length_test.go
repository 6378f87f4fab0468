package settings

import (
	"strings"
	"testing"

	"rekindle/backend/process"
)

// These are in the fingerprints of released stores, oddities included. Another spelling would orphan their KV.
var released = []struct{ env, args, want string }{
	{"", "-c 9 -b 64 --cache-ram 0", ""},
	{"", "--rope-scaling yarn --yarn-orig-ctx 4096 --override-kv a.context_length=int:9,a.attention.sliding_window=int:32",
		"a.attention.sliding_window=int:32 a.context_length=int:9 rope-scaling=yarn yarn-orig-ctx=4096"},
	{"LLAMA_ARG_ROPE_SCALING_TYPE=yarn LLAMA_ARG_YARN_ORIG_CTX=1 LLAMA_ARG_THREADS=2", "--cache-reuse 0 --yarn_orig_ctx=4096", "rope-scaling=yarn yarn-orig-ctx=4096"},
	{"", "--override-kv tokenizer.ggml.add_bos_token=bool:false --override-kv a=int:1 --override-kv a=int:2", "a=int:1=int:2"},
	{"LLAMA_ARG_CACHE_REUSE=64", "--cache-reuse 0", "cache-reuse=64"},
	{"", "--cache-reuse 256 --cache-reuse 00", "cache-reuse=00"},
	{"LLAMA_ARG_ROPE_FREQ_BASE=1e4", "--grp-attn-n 4 -gaw 512 --ROPE-SCALE 2.0 --rope-freq-scale", "grp-attn-n=4 rope-freq-base=1e4 rope-freq-scale= rope-scale=2.0"},
}

func TestSettingsAtLengthAreSpelledAsStoresHoldThem(t *testing.T) {
	for _, c := range released {
		p := process.Info{Args: strings.Fields("llama-server " + c.args), Env: append(strings.Fields(c.env), "HOME="+t.TempDir())}
		if got := strings.Join(Read(p).AtLength, " "); got != c.want {
			t.Errorf("%s %s gives %q, want %q", c.env, c.args, got, c.want)
		}
	}
}
