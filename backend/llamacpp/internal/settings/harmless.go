package settings

import (
	"path"
	"regexp"
	"slices"
	"strings"
)

// These lists name a setting by its flags without their dashes and "no-", and by its variable where that is
// spelled otherwise. A star stands for the rest of a name. Leaving one out costs a miss; a wrong entry can cost a wrong answer.
var (
	// rounding has those that choose kernels, devices and batches.
	rounding = strings.Fields(`
		t threads tb threads-batch C Cr Cb Crb cpu-* prio prio-batch poll poll-batch numa
		b batch batch-size ub ubatch ubatch-size np parallel n-parallel cb nocb cont-batching kvu kv-unified kv-unified-per-slot
		kvo nkvo kv-offload repack nr host op-offload rpc dev device ot override-tensor cmoe ncmoe n-cpu-moe ncffn n-cpu-ffn moe-cache-mib
		ngl gpu-layers n-gpu-layers sm split-mode ts tensor-split mg main-gpu fit fitt fit-target fitc fit-ctx
		lm load-mode lzm lazy-mode mmap mlock dio ndio direct-io check-tensors warmup perf dt defrag-thold swa-full`)
	// seen has those whose effect rekindle reads elsewhere: in the files, the engine's routes, its slots or AtLength.
	seen = strings.Fields(`
		m model mu model-url dr docker-repo hf hfr hf-repo hff hf-file fim-qwen-* gpt-oss-* vision-gemma-* lora lora-scaled
		c ctx-size fa flash-attn ctk ctv cache-type-k cache-type-v rope-* yarn-* grp-attn-* override-kv cache-reuse
		mm mmu mmdev mmproj mmproj-* image-min-tokens image-max-tokens mtmd-batch-max-tokens`)
	// beside has those about drafts, sampling, templates and serving. They decide which tokens there are, and not their KV.
	beside = strings.Fields(`
		spec-draft-* spec-ngram-* spec-type spec-default draft draft-* *-draft md hfd hfrd td tbd Cd Crd Cbd otd cmoed ncmoed devd ngld ctkd ctvd
		lcs lcd lookup-cache-* n predict n-predict keep context-shift e escape r reverse-prompt sp special spm-infill
		samplers sampler-seq sampling-seq s seed ignore-eos temp temperature top-* min-p xtc-* typical typical-p repeat-* *-penalty dry-*
		adaptive-target adaptive-decay dynatemp-* mirostat mirostat-* l logit-bias grammar grammar-file j jf json-schema json-schema-file bs backend-sampling
		jinja chat-template chat-template-* skip-chat-parsing prefill-assistant rea reasoning reasoning-* think think-*
		embedding embeddings pooling embd-normalize
		ctxcp ctx-checkpoints swa-checkpoints cms cpent checkpoint-* cram cache-ram cache-idle-slots cache-prompt sps slot-prompt-similarity
		port reuse-port a alias tags path static-path api-* cors-* ssl-* to timeout sse-ping-interval threads-http hft hf-token offline
		ui ui-* webui webui-* tools tools-runtime mcp-* ag agent metrics props slots endpoint-* slot-save-path media-path models-* sleep-idle-seconds
		v verbose lv verbosity log-*`)
)

var (
	flagLike    = regexp.MustCompile(`^--?[a-zA-Z]`)
	vectorFlags = []string{"--control-vector", "--control-vector-scaled", "--control-vector-layer-range"}
)

func isAccountedFor(name string) bool {
	return slices.ContainsFunc(slices.Concat(rounding, seen, beside), func(pattern string) bool {
		matches, _ := path.Match(pattern, strings.TrimPrefix(name, "no-")) // the patterns are sound
		return matches
	})
}

// Setting is spelled as its source has it. Its value may be a secret.
type Setting struct{ Name, Value string }

// Unaccounted lists the settings that may shape KV in some way that rekindle does not see.
func (s Settings) Unaccounted() (found []Setting) {
	within := false
	for _, arg := range s.args[min(1, len(s.args)):] {
		switch flag, value, _ := strings.Cut(arg, "="); {
		case flagLike.MatchString(flag):
			if within = !slices.Contains(vectorFlags, flagName(arg)) && !isAccountedFor(strings.TrimLeft(flagName(flag), "-")); within {
				found = append(found, Setting{flag, value})
			}
		case within:
			found[len(found)-1].Value += " " + arg
		}
	}
	var entries []entry
	for _, variable := range slices.Sorted(slices.Values(s.env)) { // their order is the shell's whim
		if name, value, _ := strings.Cut(variable, "="); strings.HasPrefix(name, envPrefix) {
			entries = append(entries, entry{name, value})
		}
	}
	for _, e := range append(entries, slices.Concat(s.sections...)...) {
		name, isVariable := strings.CutPrefix(e.key, envPrefix)
		if isVariable {
			name = strings.ReplaceAll(strings.ToLower(name), "_", "-")
		}
		if !isAccountedFor(name) && e.key != "version" { // that one is the file's own
			found = append(found, Setting{e.key, e.value})
		}
	}
	return found
}

// ControlVectors lists the flags about those, each followed by its files, scales and layers.
func (s Settings) ControlVectors() (words []string) {
	within := false
	for _, arg := range s.args {
		if flagLike.MatchString(arg) {
			arg = flagName(arg)
			within = slices.Contains(vectorFlags, arg)
		}
		if within {
			words = append(words, strings.Split(arg, ",")...)
		}
	}
	return words
}
