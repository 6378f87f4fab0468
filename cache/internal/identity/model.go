// Package identity tells which engines can use each other's KV. It keeps what a model is apart from how one machine
// happens to round: the traits are compared exactly, and the probe only within rounding, as a guard.
//
// Invariants:
//
//  1. A model that is not fully known fits only one with the very same fingerprints.
//  2. A known model's fingerprints follow from its traits alone, unless another with those traits and an unlike probe came first.
//  3. An entry keeps its first probe, so that small steps cannot add up to a large one.
package identity

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"rekindle/cache/internal/blocks"
)

// Model is a model as one engine runs it. It is plain data, and holds nothing of any request.
type Model struct {
	Engine string `json:"engine"` // the kind
	Label  string `json:"label"`  // its name in listings; no part of its identity
	// Traits are all that shapes its KV, by names that a user knows, such as "KV type". One that is left out is at its
	// default. A value that is only a digest begins with DigestMark.
	Traits map[string]string `json:"traits,omitempty"`
	// Known means that Traits are complete. Otherwise WhyUnknown says what could not be read.
	Known      bool   `json:"known,omitempty"`
	WhyUnknown string `json:"why_unknown,omitempty"`
	Probe      Probe  `json:"probe,omitempty"`
	// Fingerprints are those that its KV is saved under: one, or one for each part, such as a rank. The first names the model.
	Fingerprints []string `json:"fingerprints"`
	// Aliases are the other places where its KV lies, which are only read.
	Aliases []Alias `json:"aliases,omitempty"`
	// Tokenizer is a digest of what its token ids mean. Lineage is equal for one model in any quantization and on any
	// version of its engine, and differs between models. Either is empty where it cannot be told.
	Tokenizer string `json:"tokenizer,omitempty"`
	Lineage   string `json:"lineage,omitempty"`
	// Likeness is a loose probe that tells models apart which have one Lineage. It counts only where both have one.
	Likeness Probe `json:"likeness,omitempty"`
}

// DigestMark begins a trait's value that would tell a user nothing.
const DigestMark = "#"

// Alias says that the KV under Fingerprint, in a variant that begins with Variant, is what the model
// would now save under Fingerprints[Part], in a variant that begins with Now.
type Alias struct {
	Fingerprint string `json:"fingerprint"`
	Variant     string `json:"variant,omitempty"`
	Part        int    `json:"part,omitempty"`
	Now         string `json:"now,omitempty"`
}

// Fingerprint names the model. It is empty for the zero Model.
func (m Model) Fingerprint() string {
	if len(m.Fingerprints) == 0 {
		return ""
	}
	return m.Fingerprints[0]
}

// StoredUnder lists every fingerprint under which its KV may lie, those that it saves under first.
func (m Model) StoredUnder() []string {
	all := slices.Clone(m.Fingerprints)
	for _, a := range m.Aliases {
		if !slices.Contains(all, a.Fingerprint) {
			all = append(all, a.Fingerprint)
		}
	}
	return all
}

// AliasesOf lists the other fingerprints under which one part's KV lies.
func (m Model) AliasesOf(part int) (fingerprints []string) {
	for _, a := range m.Aliases {
		if a.Part == part {
			fingerprints = append(fingerprints, a.Fingerprint)
		}
	}
	return fingerprints
}

// Fits reports whether each model can use the other's KV.
func (m Model) Fits(other Model) bool {
	if m.Engine != other.Engine || m.Known != other.Known || len(m.Fingerprints) != len(other.Fingerprints) {
		return false
	}
	if !m.Known {
		return slices.Equal(m.Fingerprints, other.Fingerprints)
	}
	return maps.Equal(m.Traits, other.Traits) && m.Probe.Near(other.Probe)
}

// SameModel reports whether both are one model with one tokenizer, so that each can compute the other's token ids.
func (m Model) SameModel(other Model) bool {
	return m.Fits(other) || m.Engine == other.Engine &&
		m.Tokenizer != "" && m.Tokenizer == other.Tokenizer && m.Lineage != "" && m.Lineage == other.Lineage &&
		(len(m.Likeness) == 0 || len(other.Likeness) == 0 || m.Likeness.Near(other.Likeness))
}

// Changes says what keeps now from using m's KV, as in "KV type f16 → q8_0, other weights". It is empty if now fits.
func (m Model) Changes(now Model) string {
	if m.Fits(now) {
		return ""
	}
	if m.Engine != now.Engine {
		return fmt.Sprintf("engine %s → %s", m.Engine, now.Engine)
	}
	names := slices.AppendSeq(slices.Collect(maps.Keys(m.Traits)), maps.Keys(now.Traits))
	slices.Sort(names)
	var changes []string
	for _, name := range slices.Compact(names) {
		switch was, is := m.Traits[name], now.Traits[name]; {
		case was == is:
		case strings.HasPrefix(was, DigestMark) || strings.HasPrefix(is, DigestMark):
			changes = append(changes, "other "+name)
		default:
			changes = append(changes, fmt.Sprintf("%s %s → %s", name, cmp.Or(was, "default"), cmp.Or(is, "default")))
		}
	}
	switch {
	case len(changes) > 0:
		return strings.Join(changes, ", ")
	case m.Known && now.Known:
		return "the engine computes other values from the same files and settings"
	case now.Known:
		return "the engine may have run otherwise before: " + m.WhyUnknown
	}
	return "the engine may only round otherwise, but " + cmp.Or(now.WhyUnknown, "its settings are not all known")
}

// current is the namespace that the model would now save the KV of ns in, and which of its parts that is.
func (m Model) current(ns blocks.Namespace) (_ blocks.Namespace, part int) {
	if part = slices.Index(m.Fingerprints, ns.Fingerprint); part >= 0 {
		return ns, part
	}
	var best *Alias
	for i, a := range m.Aliases {
		if a.Fingerprint == ns.Fingerprint && strings.HasPrefix(ns.Variant(), a.Variant) && (best == nil || len(a.Variant) > len(best.Variant)) {
			best = &m.Aliases[i]
		}
	}
	if best == nil {
		return ns, -1
	}
	return ns.WithVariant(best.Now + strings.TrimPrefix(ns.Variant(), best.Variant)), best.Part
}

// Rename returns the namespace of into, which m must fit, for the KV that m has in ns. It is false if ns is not one of m's.
func (m Model) Rename(ns blocks.Namespace, into Model) (blocks.Namespace, bool) {
	ns, part := m.current(ns)
	if part < 0 || part >= len(into.Fingerprints) {
		return blocks.Namespace{}, false
	}
	ns.Fingerprint = into.Fingerprints[part]
	return ns, true
}

// derived gives the fingerprints that follow from the traits, and from whatever else is given.
func (m Model) derived(also ...any) (fingerprints []string) {
	for part := range m.Fingerprints {
		text, _ := json.Marshal([]any{m.Engine, m.Traits, part, also}) // plain data; a map's keys are sorted
		sum := sha256.Sum256(text)
		fingerprints = append(fingerprints, hex.EncodeToString(sum[:16]))
	}
	return fingerprints
}

// Limits of a model that comes from outside.
const (
	maxTraits, maxParts, maxAliases = 256, 1024, 1024
	maxText                         = 4096
	// MaxBytes bounds its JSON.
	MaxBytes = 256 << 10
)

// Check says what is wrong with a model that was read from outside.
func (m Model) Check() error {
	switch {
	case m.Engine == "" || len(m.Fingerprints) == 0 || slices.Contains(m.Fingerprints, ""):
		return fmt.Errorf("the model %.80q lacks its engine or its fingerprint", m.Label)
	case len(m.Traits) > maxTraits || len(m.Fingerprints) > maxParts || len(m.Aliases) > maxAliases:
		return fmt.Errorf("the model %.80q has more than %d traits, %d fingerprints or %d aliases", m.Label, maxTraits, maxParts, maxAliases)
	case m.Known && len(m.Traits) == 0:
		return fmt.Errorf("the model %.80q has no traits", m.Label)
	}
	texts := slices.Concat([]string{m.Engine, m.Label, m.WhyUnknown, m.Tokenizer, m.Lineage}, m.Fingerprints)
	texts = slices.AppendSeq(slices.AppendSeq(texts, maps.Keys(m.Traits)), maps.Values(m.Traits))
	for _, a := range m.Aliases {
		if a.Fingerprint == "" || a.Part < 0 || a.Part >= len(m.Fingerprints) {
			return fmt.Errorf("the model %.80q has an alias for no part of it", m.Label)
		}
		texts = append(texts, a.Fingerprint, a.Variant, a.Now)
	}
	for _, text := range texts {
		if len(text) > maxText || !utf8.ValidString(text) || strings.ContainsFunc(text, unicode.IsControl) {
			return fmt.Errorf("the model's description has the text %.80q, which is not printable or is over %d bytes", text, maxText)
		}
	}
	if text, err := json.Marshal(m); err != nil || len(text) > MaxBytes {
		return fmt.Errorf("the description of the model %.80q is not plain data of at most %d KiB", m.Label, MaxBytes>>10)
	}
	return nil
}
