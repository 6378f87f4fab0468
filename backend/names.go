package backend

import (
	"maps"
	"slices"
)

// Distinguish returns the configs with a name of its own for each: those that share a URL get their first model added to it.
func Distinguish(configs []Config) []Config {
	named, users := slices.Clone(configs), map[string]int{}
	for _, c := range configs {
		users[c.Address()]++
	}
	for i, c := range named {
		named[i].suffix = ""
		if users[c.Address()] > 1 && len(c.Models) > 0 {
			named[i].suffix = "#" + slices.Min(slices.Collect(maps.Keys(c.Models)))
		}
	}
	return named
}
