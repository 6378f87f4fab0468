package origin

import (
	"slices"
	"time"

	"github.com/cespare/xxhash/v2"
)

const (
	modelsNote = "models"
	// Clients choose the names, and some engines answer to any.
	maxNames, maxNameBytes = 128, 256
)

// models is stored as one note.
type models struct {
	Names  []name        `json:"names"` // the latest last
	Served []ServedModel `json:"served"`
}

// name is what a client has called a model.
type name struct {
	Name, Fingerprint string
	Tenant            uint64 // its hash; 0 if a release noted none
}

// ServedModel is a model that a backend has, as far as is known.
type ServedModel struct {
	Backend, Run, Label string
	Fingerprints        []string
	// OneOfSeveral means that its backend has had another model in the same run, and so has not given this one up by loading another.
	OneOfSeveral bool
}

func (m *models) noteName(tenant, fingerprint, called string) (changed bool) {
	n := name{called, fingerprint, xxhash.Sum64String(tenant)}
	if called == "" || len(called) > maxNameBytes || slices.Contains(m.Names, n) {
		return false
	}
	m.Names = append(m.Names[max(len(m.Names)-maxNames+1, 0):], n)
	return true
}

// forgetNames drops those that one tenant has used or, given nil, all.
func (m *models) forgetNames(tenant *string) {
	m.Names = slices.DeleteFunc(m.Names, func(n name) bool { return tenant == nil || n.Tenant == 0 || n.Tenant == xxhash.Sum64String(*tenant) })
}

// Called lists the fingerprints that have served requests for a model of this name.
func (l *Log) Called(model string) (fingerprints []string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, n := range l.models.Names {
		if n.Name == model {
			fingerprints = append(fingerprints, n.Fingerprint)
		}
	}
	return fingerprints
}

// NoteModel records that a run of a backend can use the KV of these fingerprints, and reports whether that is news.
func (l *Log) NoteModel(backend, run, label string, fingerprints []string) (changed bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	now := ServedModel{Backend: backend, Run: run, Label: label, Fingerprints: fingerprints}
	var rest []ServedModel
	for _, s := range l.models.Served {
		if s.Backend == backend {
			if s.Label == label && s.Run == run && slices.Equal(s.Fingerprints, fingerprints) {
				return false
			}
			s.OneOfSeveral = s.OneOfSeveral || s.Run == run && s.Label != label
			now.OneOfSeveral = now.OneOfSeveral || s.OneOfSeveral
		}
		if s.Backend != backend || s.OneOfSeveral && s.Label != label {
			rest = append(rest, s)
		}
	}
	l.models.Served = append(rest, now)
	l.notes.SetNoteFunc(modelsNote, l.encoder(&l.models))
	return true
}

// ServedModels lists the models that the backends have, or last had.
func (l *Log) ServedModels() []ServedModel {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Clone(l.models.Served)
}

// KeepBackends forgets the models of all others.
func (l *Log) KeepBackends(names []string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	before := len(l.models.Served)
	l.models.Served = slices.DeleteFunc(l.models.Served, func(s ServedModel) bool { return !slices.Contains(names, s.Backend) })
	if len(l.models.Served) < before {
		l.notes.SetNoteFunc(modelsNote, l.encoder(&l.models))
	}
}

// Served lists the fingerprints that a backend can use or, given "", that any can.
func (l *Log) Served(backend string) (fingerprints []string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, s := range l.models.Served {
		if backend == "" || s.Backend == backend {
			fingerprints = append(fingerprints, s.Fingerprints...)
		}
	}
	return fingerprints
}

// Stale reports whether the backends' models are known, and none of them can use this fingerprint's KV.
func (l *Log) Stale(fingerprint string) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return len(l.models.Served) > 0 && !slices.ContainsFunc(l.models.Served, func(s ServedModel) bool { return slices.Contains(s.Fingerprints, fingerprint) })
}

// PurgeModels refuses the saves under these fingerprints of the requests that have begun so far.
func (l *Log) PurgeModels(fingerprints []string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, fingerprint := range fingerprints {
		l.purgedModels[fingerprint] = time.Now()
	}
}
