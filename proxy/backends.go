package proxy

import (
	"maps"
	"slices"

	"rekindle/backend"
	"rekindle/proxy/internal/pool"
)

// BackendStats describes one backend.
type BackendStats struct {
	// Name is the URL, followed by "#" and a model where on-demand backends share one.
	Name string `json:"name"`
	URL  string `json:"url"`
	Kind string `json:"kind"`
	// State is "running", "starting", "stopping", "stopped" or "down". Only the last is a fault.
	State    string   `json:"state"`
	Up       bool     `json:"up"`
	Ready    bool     `json:"ready"`
	InFlight int64    `json:"in_flight"`
	Models   []string `json:"models"` // as the engine last listed them
	// ConfiguredModels are the names that the config lets clients send.
	ConfiguredModels []string `json:"configured_models"`
	OnDemand         bool     `json:"on_demand"`
	Group            string   `json:"group,omitempty"`
	Error            string   `json:"error,omitempty"`
	// NotSaving says why none of its KV is saved. It is empty while KV is saved.
	NotSaving string `json:"not_saving,omitempty"`
}

func (p *Proxy) backendStats(r *pool.Replica) BackendStats {
	config, status := r.Config(), r.Status()
	state, err := r.State()
	b := BackendStats{
		Name: r.Name(), URL: config.Address(), Kind: status.Engine.Kind, State: string(state), Up: status.Up, Ready: status.Ready, InFlight: r.InFlight(),
		Models: []string{}, ConfiguredModels: slices.AppendSeq([]string{}, maps.Keys(config.Models)), OnDemand: config.OnDemand, Group: config.Group,
	}
	slices.Sort(b.ConfiguredModels)
	for _, entry := range status.Models {
		b.Models = append(b.Models, entry.Get("id").Str)
	}
	if err != nil {
		b.Error = err.Error()
	}
	if status.Up {
		b.NotSaving = p.whyNotSaving(r.Adapter())
	}
	return b
}

func (p *Proxy) whyNotSaving(adapter backend.Adapter) string {
	if !p.options().Persist {
		return "cache.persist is off"
	}
	if adapter != nil {
		return adapter.WhyNotSaving()
	}
	return ""
}
