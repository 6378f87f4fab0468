package settings

import (
	"slices"
	"strings"
)

// atLength gives one spelling of each setting that shapes KV at length, whichever source it came from.
func (s Settings) atLength() (found []string) {
	values := map[string]string{}
	note := func(name, value string) {
		name = strings.ReplaceAll(strings.ToLower(name), "_", "-")
		switch {
		case name == "override-kv":
			for override := range strings.SplitSeq(value, ",") {
				key, _, _ := strings.Cut(override, "=")
				if !strings.HasPrefix(key, "tokenizer.") { // the tokens themselves show those
					values[key] += strings.TrimPrefix(override, key)
				}
			}
		case name == "cache-reuse" && value != "0", strings.HasPrefix(name, "rope-"), strings.HasPrefix(name, "yarn-"), strings.HasPrefix(name, "grp-attn-"):
			values[strings.TrimSuffix(name, "-type")] = "=" + value
		}
	}
	for _, e := range slices.Concat(s.sections...) {
		if name, ok := e.setting(); ok {
			note(name, e.value)
		}
	}
	if s.CacheReuse == 0 { // a later source has turned off what a file turned on
		delete(values, "cache-reuse")
	}
	for _, variable := range s.env {
		if setting, ok := strings.CutPrefix(variable, envPrefix); ok {
			name, value, _ := strings.Cut(setting, "=")
			note(name, value)
		}
	}
	for i, arg := range s.args {
		if flag, ok := strings.CutPrefix(arg, "--"); ok {
			name, value, joined := strings.Cut(flag, "=")
			if !joined && i+1 < len(s.args) {
				value = s.args[i+1]
			}
			note(name, value)
		}
	}
	for name, value := range values {
		found = append(found, name+value)
	}
	slices.Sort(found)
	return found
}

// setting is false for a key that is spelled neither as a variable nor as a flag, which the engine ignores.
func (e entry) setting() (name string, ok bool) {
	if name, ok := strings.CutPrefix(e.key, envPrefix); ok {
		return name, name == strings.ToUpper(name) && !strings.Contains(name, "-")
	}
	// Only variables end in _TYPE.
	return e.key, e.key == strings.ToLower(e.key) && !strings.Contains(e.key, "_") && !strings.HasSuffix(e.key, "-type")
}
