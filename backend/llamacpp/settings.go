package llamacpp

import (
	"cmp"
	"context"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"rekindle/backend/process"
)

// settings are those of the engine's flags that no route tells. They are known of an
// engine that runs on this machine as this user, and of a router's children.
type settings struct {
	known             bool
	batch, microBatch int
	cacheRAM          int64
	// atLength lists what shapes KV in ways that a short probe may not show.
	atLength []string
	noReuse  bool
}

func readSettings(p process.Info) settings {
	number := func(fallback int, env string, flags ...string) int {
		text, given := p.Option(env, flags...)
		if n, _ := strconv.Atoi(text); given && n >= 0 { // what cannot be read counts as 0
			return n
		}
		return fallback
	}
	return settings{
		known:      len(p.Args) > 0,
		batch:      number(2048, "LLAMA_ARG_BATCH", "--batch-size", "-b"),
		microBatch: number(512, "LLAMA_ARG_UBATCH", "--ubatch-size", "-ub"),
		cacheRAM:   int64(number(8192, "LLAMA_ARG_CACHE_RAM", "--cache-ram", "-cram")) << 20,
		atLength:   lengthSettings(p),
		noReuse:    slices.Contains(p.Args, "--no-cache-prompt"),
	}
}

// lengthSettings gives one spelling of each, whether it came as a flag or from the environment.
func lengthSettings(p process.Info) (found []string) {
	values := map[string]string{}
	note := func(name, value string) {
		name = strings.ReplaceAll(strings.ToLower(name), "_", "-")
		switch {
		case name == "override-kv":
			for override := range strings.SplitSeq(value, ",") {
				key, _, _ := strings.Cut(override, "=")
				if !strings.HasPrefix(key, "tokenizer.") { // the tokens themselves show those
					values[key] += strings.TrimPrefix(override, key)
				}
			}
		case name == "cache-reuse" && value != "0", strings.HasPrefix(name, "rope-"), strings.HasPrefix(name, "yarn-"), strings.HasPrefix(name, "grp-attn-"):
			values[strings.TrimSuffix(name, "-type")] = "=" + value
		}
	}
	for _, entry := range p.Env {
		if setting, ok := strings.CutPrefix(entry, "LLAMA_ARG_"); ok {
			name, value, _ := strings.Cut(setting, "=")
			note(name, value)
		}
	}
	for i, arg := range p.Args {
		if flag, ok := strings.CutPrefix(arg, "--"); ok {
			name, value, joined := strings.Cut(flag, "=")
			if !joined && i+1 < len(p.Args) {
				value = p.Args[i+1]
			}
			note(name, value)
		}
	}
	for name, value := range values {
		found = append(found, name+value)
	}
	slices.Sort(found)
	return found
}

// projectorDigest covers what turns an image into KV. Where that cannot be read, it is good for this start of the engine alone.
func (r *run) projectorDigest(ctx context.Context) string {
	if !r.props.takesMedia {
		return ""
	}
	path, given := r.flags.Option("LLAMA_ARG_MMPROJ", "--mmproj", "-mm")
	paths := []string{r.enginePath(path)}
	if _, fromURL := r.flags.Option("LLAMA_ARG_MMPROJ_URL", "--mmproj-url", "-mmu"); !given {
		paths = nil
		if r.settings.known && !fromURL { // it came with the model, from a hub
			paths, _ = filepath.Glob(filepath.Join(filepath.Dir(r.enginePath(r.props.modelPath)), "*mmproj*.gguf")) // no match is no path
		}
	}
	least, _ := r.flags.Option("LLAMA_ARG_IMAGE_MIN_TOKENS", "--image-min-tokens")
	most, _ := r.flags.Option("LLAMA_ARG_IMAGE_MAX_TOKENS", "--image-max-tokens")
	files := ""
	for _, path := range paths {
		files += cmp.Or(r.fileDigest(ctx, path), r.profile.Run)
	}
	return digest(cmp.Or(files, r.profile.Run), least, most)
}
