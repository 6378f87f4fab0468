package llamacpp

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/cespare/xxhash/v2"
	"github.com/tidwall/gjson"

	"rekindle/internal/portable"
)

// A fingerprint has three parts. The files' bytes catch weights that the probe
// does not touch, such as an idle expert. The probe catches what no file shows:
// the KV type, adapter scales, a file replaced after loading. The settings
// catch what shows only in a long prompt, such as a sliding window.

const (
	probeText = "Seven ferries left Åland at 04:15; x = f(y) said the log, 雨 or not, and nobody asked why."
	// Larger batches go to a threaded BLAS, whose sums depend on the thread count.
	probeTokens = 24
)

func digest(parts ...string) string {
	h := sha256.New()
	for _, part := range parts {
		fmt.Fprintf(h, "%d:%s", len(part), part)
	}
	return hex.EncodeToString(h.Sum(nil)[:16])
}

// probe fills in the profile. It costs a few tokens in one slot.
func (r *run) probe(ctx context.Context) error {
	parts := []string{"llamacpp", r.filesDigest(ctx)}
	tokens, err := r.server.tokenize(ctx, probeText, true)
	var reply gjson.Result
	if err == nil {
		tokens = tokens[:min(len(tokens), probeTokens)]
		reply, err = r.server.prefill(ctx, anySlot, tokens, false)
	}
	switch {
	case refused(err): // an embedding model, say
		r.problem = fmt.Errorf("the engine does not generate text: %w", err)
	case err != nil:
		return err
	case r.canTrySaving():
		state, err := r.probeState(ctx, int(reply.Get("id_slot").Int()), tokens)
		r.profile.Saves = err == nil
		if err != nil {
			r.explainSaveFailure(err)
		}
		parts = append(parts, state)
	}
	r.profile.Fingerprint = digest(append(parts, reply.Get("completion_probabilities").Raw)...)
	if err := r.settings.Unreadable; err != nil {
		r.env.Log.Warn("KV that is saved now will serve only this start of the engine", "cause", err)
		r.profile.Fingerprint = digest(r.profile.Fingerprint, r.profile.Run)
	}
	r.addSettings()
	if r.props.hasSlots {
		states, err := r.server.slots(ctx)
		if err != nil {
			return err
		}
		for i := range min(len(states), len(r.slots)) {
			r.slots[i].slotState = states[i]
		}
	}
	return r.verify(ctx)
}

// addSettings extends the fingerprint. Earlier releases left the settings out. What they stored is taken over
// if the probe is sure to show every setting, or else by the first start whose probe is that of the release's last.
func (r *run) addSettings() {
	settings := r.settings.AtLength
	if len(settings) == 0 {
		return
	}
	p, history := &r.profile, r.env.Store.History()
	plain := p.Fingerprint
	p.Fingerprint = digest(append([]string{plain}, settings...)...)
	if leading(settings, shownByProbe) == len(settings) {
		p.Earlier = plain
		return
	}
	// Each snapshot shows its window, but that helps only where the engine shows its own.
	unchecked := p.Window == 0 && slices.ContainsFunc(settings, func(s string) bool { return strings.Contains(s, ".attention.") })
	key := "llamacpp/earlier/" + p.Fingerprint
	if !unchecked && r.releaseLastRan(plain) {
		history.SetNote(key, []byte(plain))
	}
	p.Earlier = string(history.Note(key))
}

// shownByProbe also takes --cache-reuse, since exact KV is as good as any for an engine that allows approximate.
func shownByProbe(setting string) bool {
	return strings.HasPrefix(setting, "rope-") || strings.HasPrefix(setting, "cache-reuse=")
}

// releaseLastRan reports whether some backend's profile is still an earlier release's, and has this fingerprint.
func (r *run) releaseLastRan(fingerprint string) bool {
	history := r.env.Store.History()
	return slices.ContainsFunc(history.NoteKeys(), func(key string) bool {
		var p profile
		return strings.HasPrefix(key, "llamacpp/profile/") && json.Unmarshal(history.Note(key), &p) == nil && p.Format == 0 && p.Fingerprint == fingerprint
	})
}

// probeState saves the probe's slot, learns the layout from it, and returns its part of the fingerprint.
func (r *run) probeState(ctx context.Context, slot int, tokens []int32) (string, error) {
	h, err := r.copyTokens(ctx, slot, len(tokens))
	if err != nil {
		return "", err
	}
	defer h.close()
	if !slices.Equal(h.tokens, tokens) {
		return "", errors.New("another client took the probe's slot")
	}
	if other := (slot + 1) % len(r.slots); other != slot {
		if _, err := r.server.prefill(ctx, other, tokens[:1], false); err != nil {
			return "", err
		}
		if _, err := r.erase(ctx, other); err != nil {
			return "", err
		}
	}
	erased, err := r.erase(ctx, slot)
	if err != nil {
		return "", err
	}
	r.profile.ClearsIdle = erased == 0
	if r.profile.structure, err = r.learnStructure(ctx, slot, h); err != nil {
		return "", err
	}
	if !h.plainRows() {
		return fmt.Sprint("snapshot", h.size), nil
	}
	l := h.target.layout()
	rows, err := h.target.rows.appendBlock(nil, 0, len(tokens))
	// The number of streams follows -np, and is rewritten on every restore.
	return fmt.Sprintf("%x %x %x", l.Head, l.Sections, xxhash.Sum64(rows)), err
}

var firstShard = regexp.MustCompile(`^(.*)-00001-of-(\d{5})\.gguf$`)

// filesDigest covers the model's shards and adapters. Those of an engine on another machine are left to the probe.
func (r *run) filesDigest(ctx context.Context) string {
	paths := []string{r.props.modelPath}
	if m := firstShard.FindStringSubmatch(r.props.modelPath); m != nil {
		shards, _ := strconv.Atoi(m[2]) // five digits
		for i := 2; i <= shards; i++ {
			paths = append(paths, fmt.Sprintf("%s-%05d-of-%s.gguf", m[1], i, m[2]))
		}
	}
	var parts []string
	for _, adapter := range gjson.Parse(r.adapters).Array() {
		paths, parts = append(paths, adapter.Get("path").Str), append(parts, adapter.Get("scale").Raw)
	}
	for _, path := range paths {
		parts = append(parts, r.fileDigest(ctx, r.enginePath(path)))
	}
	return digest(parts...)
}

// fileDigest reads a file once, and again only when it has changed.
func (r *run) fileDigest(ctx context.Context, path string) string {
	stamp := portable.FileVersion(path)
	if stamp == "" {
		return ""
	}
	history, key := r.env.Store.History(), "llamacpp/file/"+path
	version := digest(stamp)
	if sum, ok := strings.CutPrefix(string(history.Note(key)), version); ok {
		return sum
	}
	f, err := os.Open(path)
	if err != nil {
		return ""
	}
	defer f.Close()
	h, buffer := xxhash.New(), make([]byte, 1<<20)
	for n := int64(1); n > 0; {
		if n, err = io.CopyBuffer(h, io.LimitReader(f, 64<<20), buffer); err != nil || ctx.Err() != nil {
			return ""
		}
	}
	sum := strconv.FormatUint(h.Sum64(), 16)
	history.SetNote(key, []byte(version+sum))
	return sum
}
