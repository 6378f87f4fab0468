// Package profile learns what a run of llama-server is: which model it has, and the structure of its slot files.
//
// The engine accepts a slot file from any model of the same shape, and then answers wrongly. In deep layers a small
// real change looks like rounding, so a model is told by its files' bytes, its settings and its slots' layout.
// The probe only guards that. Where any of those cannot be read, the probe's exact bits are part of the fingerprint.
//
// Invariant: fingerprints and the Profile's JSON are stored, so neither may change. Tests pin both.
package profile

import (
	"rekindle/backend/llamacpp/internal/placement"
	"rekindle/backend/llamacpp/internal/slotfile"
	"rekindle/cache"
)

// Format is that of the Profiles written now.
const Format = 2

// Profile is what is known of a run. It is kept in the store, so that a proxy
// that restarts alone need not disturb the engine with another probe.
type Profile struct {
	Format      int
	Boot        string // digest of all that tells this start from another
	Run         string
	Fingerprint string
	Saves       bool // slots can be saved
	ClearsIdle  bool // a task on one slot moves the idle ones to the engine's RAM cache
	slotfile.Structure
	Sizes slotfile.Sizes // unknown to the first release
	Model cache.Model    `json:"-"` // the store's table keeps it

	Scope      *placement.Scope // of the first request
	MultiScope bool             `json:"Mixed"` // the engine's memory may hold KV that is not that scope's
	OffDisk    bool             // some request asked to stay off the disk
}

// SaveForms lists those to save in, the best first.
func (p Profile) SaveForms() []slotfile.Form { return p.Forms(p.Fingerprint) }

// RestoreForms lists those to restore from, the best first.
func (p Profile) RestoreForms() []slotfile.Form {
	own := readable(p.Structure, p.Fingerprint)
	forms := own
	for _, alias := range p.Model.Aliases {
		for _, f := range own {
			if f.Variant == alias.Now {
				f.Fingerprint, f.Variant = alias.Fingerprint, alias.Variant
				forms = append(forms, f)
			}
		}
	}
	return forms
}

// SetModel takes the model as the store knows it.
func (p *Profile) SetModel(m cache.Model) { p.Model, p.Fingerprint = m, m.Fingerprint() }

// Fingerprints lists those under which the store may have the run's KV.
func (p Profile) Fingerprints() []string { return p.Model.StoredUnder() }

// Namespace is where a scope's KV is stored in one form. label names the model in listings.
func Namespace(f slotfile.Form, s placement.Scope, label string) cache.Namespace {
	return cache.Namespace{Fingerprint: f.Fingerprint, Tenant: s.Tenant, Salt: s.Salt, Label: label}.WithVariant(f.Variant + s.Variant)
}
