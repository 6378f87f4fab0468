package plugin

import (
	"slices"

	"rekindle/backend/internal/snapshots"
	"rekindle/cache"
)

// A plugin names its KV by fingerprints that change with its version and its hardware. If it also announces
// an identity, the store saves that KV under fingerprints that do not, and the plugin's own become aliases.
// So the rest of this package sees only the store's, and a plugin only its own.

// renaming is where the KV of the models of one run of an engine lies.
type renaming struct {
	boot    string
	saved   map[string]string   // the store's fingerprint, by the plugin's
	aliases map[string][]string // by the store's fingerprint
}

// noteModel tells the store of an announcement's model, and gives the announcement the store's fingerprints. The caller holds mu.
func (a *adapter) noteModel(p *announcement) {
	if p.notedBy == a || len(p.Fingerprints) == 0 {
		return
	}
	if p.notedBy == nil {
		p.own = p.Fingerprints
	}
	m := a.env.Store.NoteModel(a.env.Config.Name(), p.Boot, p.describe())
	if a.renaming.boot != p.Boot {
		a.renaming = renaming{p.Boot, map[string]string{}, map[string][]string{}}
	}
	for part, own := range p.parts() {
		a.renaming.saved[own] = m.Fingerprints[part]
		a.renaming.aliases[m.Fingerprints[part]] = m.AliasesOf(part)
	}
	p.notedBy = a
	if saved := a.renaming.all(p.Boot, p.own); !slices.Equal(saved, p.Fingerprints) { // after a reload, others may be reading them
		p.Fingerprints = saved
	}
}

// parts lists the plugin's own fingerprints once each. Ranks that hold the same KV have the same one.
func (p *announcement) parts() (parts []string) {
	for _, fingerprint := range p.own {
		if !slices.Contains(parts, fingerprint) {
			parts = append(parts, fingerprint)
		}
	}
	return parts
}

func (p *announcement) describe() cache.Model {
	m := p.Identity
	m.Engine, m.Label, m.Fingerprints, m.Aliases = p.Engine, p.Model, p.parts(), nil
	if m.Check() != nil {
		return cache.Model{Engine: p.Engine, Label: p.Model, Fingerprints: p.parts()}
	}
	if m.Known {
		for part, own := range m.Fingerprints {
			m.Aliases = append(m.Aliases, cache.Alias{Fingerprint: own, Part: part})
		}
	}
	return m
}

// of leaves a fingerprint as it is whose announcement is yet to arrive. What is saved under it is then found by its alias.
func (r renaming) of(boot, own string) string {
	if saved, known := r.saved[own]; known && r.boot == boot {
		return saved
	}
	return own
}

func (r renaming) all(boot string, own []string) (saved []string) {
	for _, fingerprint := range own {
		saved = append(saved, r.of(boot, fingerprint))
	}
	return saved
}

// storedUnder lists a fingerprint of the store's, and then its aliases.
func (a *adapter) storedUnder(fingerprint string) []string {
	a.server.mu.Lock()
	defer a.server.mu.Unlock()
	return append([]string{fingerprint}, a.renaming.aliases[fingerprint]...)
}

// longest is the best match under the chain's fingerprint or any of its aliases.
func (a *adapter) longest(chain cache.Chain, find func(cache.Chain) cache.Match) (best cache.Match) {
	for _, fingerprint := range a.storedUnder(chain.Namespace.Fingerprint) {
		if chain.Namespace.Fingerprint = fingerprint; best.Tokens < len(chain.Tokens) {
			if m := find(chain); m.Tokens > best.Tokens {
				best = m
			}
		}
	}
	return best
}

func (a *adapter) findRows(chain cache.Chain) cache.Match { return a.longest(chain, a.env.Store.Match) }

func (a *adapter) findSnapshot(chain cache.Chain) cache.Match {
	return a.longest(chain, func(c cache.Chain) cache.Match { return snapshots.Find(a.env.Store, c) })
}
