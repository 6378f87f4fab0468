package profile

import (
	"slices"
	"strings"

	"rekindle/backend/llamacpp/internal/slotfile"
	"rekindle/cache"
)

// The first release left the settings out of its fingerprints, and kept every slot whole that was more than plain rows.
// The second kept a model's whole index in each snapshot.

func (p Profile) earlierForms() (forms []slotfile.Form) {
	if p.Unindexed != nil {
		p.Structure = *p.Unindexed
		forms = slices.DeleteFunc(p.SaveForms(), func(f slotfile.Form) bool { return f.Whole })
	}
	if p.Earlier != "" {
		forms = append(forms, slotfile.Form{Fingerprint: p.Earlier, Whole: true})
		if p.Known {
			forms = append(forms, p.Split(p.Earlier))
		}
	}
	return forms
}

// earlier returns plain, the fingerprint without the settings, if what was stored under it can be taken over: if the
// probe is sure to show every setting, or else for the first start whose probe is that of the release's last.
func (p Profile) earlier(store cache.KV, plain string, settings []string) string {
	if !slices.ContainsFunc(settings, func(s string) bool { return !shownByProbe(s) }) {
		return plain
	}
	// Each snapshot shows its window, but that helps only where the engine shows its own.
	unchecked := p.Window == 0 && slices.ContainsFunc(settings, func(s string) bool { return strings.Contains(s, ".attention.") })
	notes := store.History().Notes("llamacpp/earlier")
	if !unchecked && releaseLastRan(store, plain) {
		notes.SetNote(p.Fingerprint, []byte(plain))
	}
	return string(notes.Note(p.Fingerprint))
}

// shownByProbe also takes --cache-reuse, since exact KV is as good as any for an engine that allows approximate.
func shownByProbe(setting string) bool {
	return strings.HasPrefix(setting, "rope-") || strings.HasPrefix(setting, "cache-reuse=")
}

// releaseLastRan reports whether some backend's profile is still the first release's, and has this fingerprint.
func releaseLastRan(store cache.KV, fingerprint string) bool {
	for engine := range profiles(store).All() {
		if p := Load(store, engine); p.Format == 0 && p.Fingerprint == fingerprint {
			return true
		}
	}
	return false
}
