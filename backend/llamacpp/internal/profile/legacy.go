package profile

import (
	"slices"
	"strings"

	"rekindle/backend/llamacpp/internal/slotfile"
	"rekindle/cache"
)

// The releases named all KV as that of an unknown model is still named: by the probe's exact bits. The first also left
// the settings out. The second kept a model's whole index in each snapshot.

// aliases says where the releases put the KV that now has the structure now. They are made
// only where the engine rounds as it did then, and from then on the store's table has them.
func aliases(exact, now slotfile.Structure, fingerprints ...string) (found []cache.Alias) {
	for _, fingerprint := range fingerprints {
		for i, form := range readable(exact, fingerprint) {
			a := cache.Alias{Fingerprint: fingerprint, Variant: form.Variant, Now: readable(now, "")[i].Variant}
			if fingerprint != "" && !slices.Contains(found, a) {
				found = append(found, a)
			}
		}
	}
	return found
}

// readable lists the forms to save in, and then those that only the second release wrote.
func readable(s slotfile.Structure, fingerprint string) []slotfile.Form {
	forms := s.Forms(fingerprint)
	if s.Unindexed != nil {
		forms = append(forms, slices.DeleteFunc(s.Unindexed.Forms(fingerprint), func(f slotfile.Form) bool { return f.Whole })...)
	}
	return forms
}

// withoutSettings returns plain, the first release's fingerprint, if what was stored under it can be taken over: if the
// probe is sure to show every setting, or else for the first start whose probe is that of the release's last.
func withoutSettings(store cache.KV, exact, plain string, window int, settings []string) string {
	if !slices.ContainsFunc(settings, func(s string) bool { return !shownByProbe(s) }) {
		return plain
	}
	// Each snapshot shows its window, but that helps only where the engine shows its own.
	unchecked := window == 0 && slices.ContainsFunc(settings, func(s string) bool { return strings.Contains(s, ".attention.") })
	if !unchecked && releaseLastRan(store, plain) {
		return plain
	}
	return string(store.History().Notes("llamacpp/earlier").Note(exact)) // as the second release decided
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
