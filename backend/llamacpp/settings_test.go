package llamacpp

import (
	"slices"
	"strings"
	"testing"

	"rekindle/backend/process"
)

func TestSettingsThatShapeLongPromptsHaveOneSpelling(t *testing.T) {
	want := []string{"a.attention.sliding_window=int:32", "a.context_length=int:9", "rope-scaling=yarn", "yarn-orig-ctx=4096"}
	for _, p := range []process.Info{
		{Args: strings.Fields("llama-server -c 9 --rope-scaling yarn --yarn-orig-ctx 4096 --override-kv a.context_length=int:9,a.attention.sliding_window=int:32")},
		{
			Args: strings.Fields("llama-server --override-kv a.attention.sliding_window=int:32 --cache-reuse 0 --yarn_orig_ctx=4096" +
				" --override-kv tokenizer.ggml.add_bos_token=bool:false --override-kv a.context_length=int:9"),
			Env: []string{"LLAMA_ARG_ROPE_SCALING_TYPE=yarn", "LLAMA_ARG_YARN_ORIG_CTX=1", "LLAMA_ARG_THREADS=2"},
		},
	} {
		if got := lengthSettings(p); !slices.Equal(got, want) {
			t.Errorf("%v gives %v", p.Args, got)
		}
	}
}
