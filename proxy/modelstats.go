package proxy

import (
	"maps"
	"slices"
	"strings"

	"rekindle/proxy/internal/pool"
)

// ModelStats is what every caller may know of the engines behind one model.
type ModelStats struct {
	Name      string `json:"name"`  // "*" for a backend that takes any, or has not listed its own yet
	State     string `json:"state"` // the best of its backends' states
	NotSaving bool   `json:"not_saving"`
	// Labels are the engines' other names for it, under which its KV is listed.
	Labels []string `json:"labels,omitempty"`
}

func modelStats(backends []BackendStats) []ModelStats {
	rank := func(state string) int {
		return slices.Index([]string{"down", "stopped", "stopping", "starting", "running"}, state)
	}
	models := []ModelStats{}
	for _, b := range backends {
		for _, name := range b.servedNames() {
			i := slices.IndexFunc(models, func(m ModelStats) bool { return m.Name == name })
			if i < 0 {
				i, models = len(models), append(models, ModelStats{Name: name, State: b.State})
			}
			m := &models[i]
			m.NotSaving = m.NotSaving || b.NotSaving != ""
			if rank(b.State) > rank(m.State) {
				m.State = b.State
			}
		}
	}
	slices.SortFunc(models, func(a, b ModelStats) int { return strings.Compare(a.Name, b.Name) })
	return models
}

func (b BackendStats) servedNames() []string {
	switch {
	case len(b.ConfiguredModels) > 0:
		return b.ConfiguredModels
	case len(b.Models) > 0:
		return b.Models
	}
	return []string{"*"}
}

// nameOf is the one name of a backend's model: the first that the config gives it, or else the engine's label.
func nameOf(r *pool.Replica, label string) string {
	names := r.Config().Models
	engineNames := slices.Compact(slices.Sorted(maps.Values(names)))
	for _, name := range slices.Sorted(maps.Keys(names)) {
		// An engine with one model may answer to any name.
		if name != pool.AnyModel && (names[name] == label || len(engineNames) == 1) {
			return name
		}
	}
	return label
}

// servedModel is the name of the model that answered a request for another. It is empty if they are the same, or if it is not known.
func (p *Proxy) servedModel(r *pool.Replica, asked, fingerprint string) string {
	if _, configured := r.Config().Models[asked]; configured {
		return ""
	}
	for _, m := range p.store.ServedModels() {
		if m.Backend == r.Name() && slices.Contains(m.Fingerprints, fingerprint) && nameOf(r, m.Label) != asked {
			return nameOf(r, m.Label)
		}
	}
	return ""
}

func (p *Proxy) addLabels(models []ModelStats) {
	served := p.store.ServedModels()
	for _, r := range p.pool.All() {
		for _, m := range served {
			if m.Backend != r.Name() {
				continue
			}
			name := nameOf(r, m.Label)
			if i := slices.IndexFunc(models, func(s ModelStats) bool { return s.Name == name }); i >= 0 && name != m.Label && !slices.Contains(models[i].Labels, m.Label) {
				models[i].Labels = append(models[i].Labels, m.Label)
			}
		}
	}
}
