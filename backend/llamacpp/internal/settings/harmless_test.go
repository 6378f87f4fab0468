package settings

import (
	"fmt"
	"slices"
	"strings"
	"testing"
)

func TestSettingsThatAreNotKnownAreListedWithTheirValues(t *testing.T) {
	const usual = "llama-server -m a.gguf -ngl -1 --no-repack --ctx_size 8192 -fa on --temp 0.2 --no-webui --log-verbosity 4 --rope-scale 2 --control-vector v.gguf"
	for _, c := range []struct{ flags, variable, key, want string }{
		{"", "LLAMA_ARG_N_GPU_LAYERS=9", "ubatch-size", ""},
		{"", "GGML_CUDA_FORCE_MMQ=1", "LLAMA_ARG_NO_MMAP", ""},
		{"--attention non-causal", "", "t", "{--attention  non-causal}"},
		{"--no-new=secret", "", "t", "{--no-new secret}"},
		{"--control-vector=v.gguf", "", "t", "{--control-vector v.gguf}"},
		{"", "LLAMA_ARG_NEW=secret", "t", "{LLAMA_ARG_NEW secret}"},
		{"", "", "control-vector", "{control-vector 1}"},
		{"--new 1 -2 -t 4 --newer", "LLAMA_ARG_NEW=3", "t", "{--new  1 -2} {--newer } {LLAMA_ARG_NEW 3}"},
	} {
		s := Settings{args: strings.Fields(usual + " " + c.flags), env: []string{c.variable}, sections: []section{{{c.key, "1"}}}}
		if got := fmt.Sprint(s.Unaccounted()); got != "["+c.want+"]" {
			t.Errorf("%+v: got %q", c, got)
		}
	}
}

func TestControlVectorsComeWithTheirScalesAndLayers(t *testing.T) {
	s := Settings{args: strings.Fields("llama-server --control_vector a,b -c 1 --control-vector-scaled c -0.5 --control-vector-layer-range 2 3 -t 1")}
	if got := s.ControlVectors(); !slices.Equal(got, strings.Fields("--control-vector a b --control-vector-scaled c -0.5 --control-vector-layer-range 2 3")) {
		t.Errorf("got %q", got)
	}
}
