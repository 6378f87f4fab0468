package profile

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"strconv"
	"strings"

	"github.com/tidwall/gjson"

	"rekindle/backend/llamacpp/internal/digest"
	"rekindle/backend/llamacpp/internal/slotfile"
	"rekindle/cache"
)

// The names and values of the traits go into fingerprints, so they never change.

// identify describes the model, given the probe's slot if that could be saved. The model is Known if nothing that shapes
// KV is hidden from rekindle. It returns the structure that KV is then saved with.
func (e Engine) identify(ctx context.Context, s slotfile.Structure, slot *slotfile.File) (cache.Model, slotfile.Structure) {
	m := cache.Model{Engine: "llamacpp", Label: e.Props.Alias, Traits: map[string]string{}}
	hidden := cmp.Or(e.describeSettings(ctx, m.Traits), e.describeAdapters(ctx, m.Traits), e.describeWeights(ctx, &m))
	if slot == nil {
		m.WhyUnknown = "its slots could not be saved"
		return m, s
	}
	maps.Copy(m.Traits, slot.Traits(s))
	if m.Likeness = slot.Likeness(); m.Lineage == "" && m.Likeness != nil { // without its files, its name must do
		m.Tokenizer, m.Lineage = digest.Of(fmt.Sprint(slot.Tokens)), digest.Of(e.Props.ModelPath, e.Props.Alias)
	}
	if hidden == nil {
		m.Probe, hidden = slot.Sketch()
	}
	if hidden != nil {
		m.Probe, m.WhyUnknown = nil, hidden.Error()
		return m, s
	}
	m.Known = true
	return m, slot.Portable(s, e.draftDigest(ctx))
}

func (e Engine) describeSettings(ctx context.Context, traits map[string]string) (hidden error) {
	for _, setting := range e.Settings.AtLength {
		name, value, _ := strings.Cut(setting, "=")
		traits[name] = cmp.Or(value, "set")
	}
	switch unaccounted := e.Settings.Unaccounted(); {
	case e.Settings.Unreadable != nil:
		return errors.New("its config.ini cannot be read as it was when it started")
	case !e.IsServer || len(e.Process.Env) == 0:
		return errors.New("its flags cannot be read from here")
	case len(unaccounted) > 0:
		return fmt.Errorf("%.80q is not known to leave KV as it is", unaccounted[0].Name)
	}
	vectors := e.Settings.ControlVectors()
	for i, word := range vectors {
		if _, err := strconv.ParseFloat(word, 64); err == nil || strings.HasPrefix(word, "--") {
			continue
		}
		path, scale := word, ""
		if at := strings.LastIndexByte(word, ':'); at > 1 { // not a drive's letter
			path, scale = word[:at], word[at:]
		}
		sum, err := e.loadedDigest(ctx, path)
		vectors[i], hidden = sum+scale, cmp.Or(hidden, err)
	}
	if len(vectors) > 0 {
		traits["control vectors"] = cache.DigestMark + digest.Of(vectors...)
	}
	return hidden
}

func (e Engine) describeAdapters(ctx context.Context, traits map[string]string) (hidden error) {
	var sums, scales []string
	for _, adapter := range gjson.Parse(e.Adapters).Array() {
		sum, err := e.loadedDigest(ctx, adapter.Get("path").Str)
		sums, scales, hidden = append(sums, sum), append(scales, fmt.Sprint(float32(adapter.Get("scale").Num))), cmp.Or(hidden, err)
	}
	if len(sums) > 0 {
		traits["adapters"], traits["adapter scales"] = cache.DigestMark+digest.Of(sums...), strings.Join(scales, " ")
	}
	return hidden
}

func (e Engine) describeWeights(ctx context.Context, m *cache.Model) (hidden error) {
	var sums []string
	for _, path := range e.shards() {
		sum, err := e.loadedDigest(ctx, path)
		if sum == "" {
			return err
		}
		sums, hidden = append(sums, sum), cmp.Or(hidden, err)
	}
	weights := digest.Of(sums...)
	m.Traits["weights"] = cache.DigestMark + weights
	facts, err := e.facts(weights)
	if err != nil {
		return fmt.Errorf("the head of its file cannot be read: %w", err)
	}
	m.Tokenizer, m.Lineage, m.Traits["quantization"] = facts.Tokenizer, facts.Lineage, facts.Quantization
	if facts.LongFrom > 0 && int64(e.Props.Context) > facts.LongFrom {
		m.Traits["rope factors"] = "long"
	}
	return hidden
}

// draftDigest names the draft model, as far as that can be done.
func (e Engine) draftDigest(ctx context.Context) string {
	path, _ := e.Settings.Option("LLAMA_ARG_SPEC_DRAFT_MODEL", "--spec-draft-model", "--model-draft", "-md")
	repo, _ := e.Settings.Option("LLAMA_ARG_SPEC_DRAFT_HF_REPO", "--spec-draft-hf", "--hf-repo-draft", "-hfd", "-hfrd")
	kind, _ := e.Settings.Option("LLAMA_ARG_SPEC_TYPE", "--spec-type")
	return digest.Of(e.fileDigest(ctx, e.Path(path)), repo, kind)
}
