package config

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"rekindle/backend"
)

// checkGrouping refuses on-demand settings that would do nothing or could never be served, and
// a URL that two engines would need at once. It returns the key within the table, and its problem.
func checkGrouping(b backend.Config, earlier []backend.Config) (key, problem string) {
	switch {
	case !b.OnDemand && b.Group != "":
		return "group", "has no use without on_demand = true; add that, or this engine would run beside the others of its group"
	case !b.OnDemand && b.IdleTimeout.Duration != 0:
		return "idle_timeout", "has no use without on_demand = true; add that, so that the engine can be started again"
	case !b.OnDemand:
	case len(b.Command) == 0:
		return "on_demand", `needs a command that starts the engine, such as command = ["llama-server", "-m", "model.gguf", "--port", "8000"]`
	case len(b.Models) == 0:
		return "on_demand", `needs models, the names that start the engine, such as models = { coder = "coder" }`
	}
	names := slices.Sorted(maps.Keys(b.Models))
	if at := slices.IndexFunc(names, func(name string) bool { return name == "" || b.Models[name] == "" }); b.OnDemand && at >= 0 {
		return "models", `has an empty name; write the name that clients send = the engine's name, as in { coder = "coder" }`
	}
	for _, other := range earlier {
		sameGroup := b.Group != "" && b.Group == other.Group
		twice := slices.IndexFunc(names, func(name string) bool { _, has := other.Models[name]; return has })
		switch {
		case b.Group != other.Group && strings.EqualFold(b.Group, other.Group):
			return "group", fmt.Sprintf("%q and an earlier backend's %q would be two groups; write them alike", b.Group, other.Group)
		case b.Address() == other.Address() && !sameGroup && (b.OnDemand || other.OnDemand):
			return "url", "is an earlier backend's too; give it another port, or give both on_demand = true and one group"
		case b.Address() == other.Address() && !sameGroup:
			return "url", "names an engine that an earlier backend has; list each once"
		case sameGroup && twice >= 0:
			return "models", fmt.Sprintf("%q is also a model of an earlier backend in the group %q; give each engine names of its own", names[twice], b.Group)
		}
	}
	return "", ""
}
