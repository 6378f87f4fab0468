package proxy

import (
	"slices"
	"strings"
)

// ModelStats is what every caller may know of the engines behind one model.
type ModelStats struct {
	Name      string `json:"name"`  // "*" for a backend that takes any, or has not listed its own yet
	State     string `json:"state"` // the best of its backends' states
	NotSaving bool   `json:"not_saving"`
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
