// Package profile learns what a run of llama-server is: its model's fingerprint, and the structure of its slot files.
//
// The engine accepts a slot file from any model of the same shape, and then answers wrongly. So a
// fingerprint has three parts. The files' bytes catch weights that the probe does not touch, such as an idle expert.
// The probe catches what no file shows: the KV type, adapter scales, a file replaced after loading. The
// settings catch what shows only in a long prompt, such as a sliding window.
//
// Invariant: fingerprints and the Profile's JSON are stored, so neither may change. Tests pin both.
package profile

import (
	"slices"

	"rekindle/backend/llamacpp/internal/placement"
	"rekindle/backend/llamacpp/internal/slotfile"
	"rekindle/cache"
)

// Format is that of the Profiles written now.
const Format = 1

// Profile is what is known of a run. It is kept in the store, so that a proxy
// that restarts alone need not disturb the engine with another probe.
type Profile struct {
	Format      int
	Boot        string // digest of all that tells this start from another
	Run         string
	Fingerprint string
	Earlier     string // the fingerprint under which the first release stored this set-up's KV, if that differs
	Saves       bool   // slots can be saved
	ClearsIdle  bool   // a task on one slot moves the idle ones to the engine's RAM cache
	slotfile.Structure
	Sizes slotfile.Sizes // unknown to the first release

	Scope      *placement.Scope // of the first request
	MultiScope bool             `json:"Mixed"` // the engine's memory may hold KV that is not that scope's
	OffDisk    bool             // some request asked to stay off the disk
}

// SaveForms lists those to save in, the best first.
func (p Profile) SaveForms() []slotfile.Form { return p.Forms(p.Fingerprint) }

// RestoreForms lists those to restore from, the best first.
func (p Profile) RestoreForms() []slotfile.Form {
	return slices.Concat(p.SaveForms(), p.earlierForms())
}

// Fingerprints lists those under which the store may have the run's KV.
func (p Profile) Fingerprints() []string {
	if p.Earlier == "" || p.Earlier == p.Fingerprint {
		return []string{p.Fingerprint}
	}
	return []string{p.Fingerprint, p.Earlier}
}

// Namespace is where a scope's KV is stored in one form. label names the model in listings.
func Namespace(f slotfile.Form, s placement.Scope, label string) cache.Namespace {
	return cache.Namespace{Fingerprint: f.Fingerprint, Tenant: s.Tenant, Salt: s.Salt, Label: label}.WithVariant(f.Variant + s.Variant)
}
