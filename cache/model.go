package cache

import (
	"slices"

	"rekindle/cache/internal/budget"
	"rekindle/cache/internal/identity"
)

type (
	// Model is a model as one engine runs it: plain data that can be written as JSON. Its methods are:
	//
	//	m.Fingerprint()     the one that names it
	//	m.StoredUnder()     every fingerprint under which its KV may lie
	//	m.Fits(other)       each can use the other's KV
	//	m.SameModel(other)  each can compute the other's token ids: one model, perhaps quantized or run otherwise
	//	m.Changes(now)      why now does not fit, as in "KV type f16 → q8_0"
	//	m.Rename(ns, into)  the namespace in which into, which fits, keeps what m has in ns
	//	m.Check()           what is wrong with one that was read from outside
	//
	// A Model that the store returns shares its maps and slices, and must not be changed.
	Model = identity.Model
	// Alias is a place where a model's KV was saved earlier.
	Alias = identity.Alias
	// Probe is what an engine computed for a fixed text.
	Probe = identity.Probe
	// ProbeSample is a part of a Probe.
	ProbeSample = identity.Sample
)

const (
	// DigestMark begins the value of a trait that is only a digest.
	DigestMark = identity.DigestMark
	// MaxModelBytes bounds the JSON of a Model that passes Check.
	MaxModelBytes = identity.MaxBytes
)

// NoteModel records the model that a run of a backend has, and returns it with the fingerprints to save
// under and the aliases to read. m has the engine's own Fingerprints, which stand unless it is Known.
// A pin whose model no backend has is stale.
func (s *Store) NoteModel(backend, run string, m Model) Model {
	known := s.Models()
	m = s.models.Enter(m)
	if s.origins.NoteModel(backend, run, m.Label, m.StoredUnder()) {
		s.history.AfterCommit(s.ReserveSave())
		s.recompute.version.Add(1)
		s.logChange(backend, known, m)
		s.blocks.RequestUpkeep() // its KV may be the first to be evicted
	}
	return m
}

// NoteBackends forgets the models of all backends but these.
func (s *Store) NoteBackends(names []string) { s.origins.KeepBackends(names) }

// AddModel enters a model from another store, and returns what this store makes of it. KV that foreign has in ns is to be
// saved in foreign.Rename(ns, local). An engine that fits, whether it runs now or starts later, then hits it.
// A model that fails Check is refused. An entry that gets no KV does no harm, and is dropped in time.
func (s *Store) AddModel(foreign Model) (local Model, err error) {
	if err = foreign.Check(); err == nil {
		local, err = s.models.Import(foreign)
	}
	if err != nil {
		return Model{}, budget.Refuse("%v", err)
	}
	return local, nil
}

// Model returns the model whose KV lies under a fingerprint. It is false for KV of
// an earlier release whose engine has not run since: that has only its fingerprint.
func (s *Store) Model(fingerprint string) (Model, bool) { return s.models.Of(fingerprint) }

// Models lists all that the store knows, the one that was seen or imported last first.
func (s *Store) Models() []Model { return s.models.All() }

// ModelsOf lists the models that a backend has, or had when it last ran. Given "", it lists those of all backends.
func (s *Store) ModelsOf(backend string) []Model {
	served := s.origins.Served(backend)
	return slices.DeleteFunc(s.Models(), func(m Model) bool { return !slices.Contains(served, m.Fingerprint()) })
}

// EarlierModels lists those whose KV now cannot use, but whose token ids it can compute, the latest first: the same
// model as it ran before, or as it was imported. It leaves out those that have no KV or pin here, and those that a backend still has.
func (s *Store) EarlierModels(now Model) []Model {
	return slices.DeleteFunc(s.Models(), func(m Model) bool {
		return m.Fits(now) || !m.SameModel(now) || slices.Contains(s.origins.Served(""), m.Fingerprint()) || !slices.ContainsFunc(m.StoredUnder(), s.holds)
	})
}

// holds reports whether the disk has KV or a pin under a fingerprint.
func (s *Store) holds(fingerprint string) bool {
	return len(s.Namespaces(fingerprint)) > 0 || len(s.pinnedChains(func(ns Namespace) bool { return ns.Fingerprint == fingerprint })) > 0
}

func (s *Store) openModels() {
	s.models = identity.Open(s.history.Notes("model"), s.holds, func(fingerprint string) bool {
		return slices.Contains(s.origins.Served(""), fingerprint)
	})
}
