// Package settings reads those of llama-server's settings that no route tells. It reads them as the engine does:
// from /etc/llama.cpp/config.ini, the user's llama.cpp/config.ini, LLAMA_ARG_* variables and flags, each overriding the earlier.
//
// Invariant: AtLength goes into stored fingerprints, so its spelling never changes.
package settings

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"rekindle/backend/process"
)

// Settings are an engine's. Where it is not Known, they are llama.cpp's defaults.
type Settings struct {
	// Known is true of an engine that runs on this machine, and of a router's children.
	Known             bool
	Batch, MicroBatch int
	CacheRAM          int64  // in bytes; negative for no limit
	CacheRAMSet       bool   // one of the four sources gives it
	SlotDir           string // "" if it has none
	NoSlots           bool   // it has no /slots
	NoReuse           bool   // --no-cache-prompt
	CacheReuse        int
	Similarity        float64 // --slot-prompt-similarity
	Checkpoints       int     // --ctx-checkpoints
	SPMInfill         bool
	// AtLength lists what shapes KV in ways that a short probe may not show.
	AtLength []string
	// Unreadable says why a config.ini may hold, or have held, settings that are missing here, and what to do about it.
	Unreadable error

	args, env []string
	sections  []section // of the config files, in the order that they apply in
}

// Read returns a process's settings. For a router's child, p is the router with the child's Args.
// For a command that is still to be started, p has no PID. With neither PID nor Env, no file is read.
func Read(p process.Info) Settings {
	s := Settings{Known: len(p.Args) > 0, args: p.Args, env: p.Env}
	if s.Known && (p.PID != 0 || p.Env != nil) {
		s.sections, s.Unreadable = readConfigFiles(p)
	}
	s.Batch = number(s, 2048, "LLAMA_ARG_BATCH", "--batch-size", "-b")
	s.MicroBatch = number(s, 512, "LLAMA_ARG_UBATCH", "--ubatch-size", "-ub")
	if s.MicroBatch <= 0 {
		s.MicroBatch = s.Batch
	}
	cacheRAM, given := s.Option("LLAMA_ARG_CACHE_RAM", "--cache-ram", "-cram")
	s.CacheRAM, s.CacheRAMSet = leadingNumber[int64](cacheRAM, 8192)<<20, given
	s.CacheReuse = number(s, 0, "LLAMA_ARG_CACHE_REUSE", "--cache-reuse")
	s.Similarity = number(s, 0.1, "", "--slot-prompt-similarity", "-sps")
	s.Checkpoints = number(s, 32, "LLAMA_ARG_CTX_CHECKPOINTS", "--ctx-checkpoints", "--swa-checkpoints", "-ctxcp")
	s.NoReuse = s.turnedOff("CACHE_PROMPT", "cache-prompt")
	s.NoSlots = s.turnedOff("ENDPOINT_SLOTS", "slots")
	_, inFile := s.fromFiles("spm-infill") // the engine ignores the value of a flag that has no negative form
	s.SPMInfill = inFile || slices.ContainsFunc(s.args, func(arg string) bool { return flagName(arg) == "--spm-infill" })
	s.SlotDir, _ = s.Option("LLAMA_ARG_SLOT_SAVE_PATH", "--slot-save-path")
	if s.SlotDir != "" && !filepath.IsAbs(s.SlotDir) {
		s.SlotDir = filepath.Join(p.Dir, s.SlotDir)
	}
	s.AtLength = s.atLength()
	return s
}

// Option returns the value in force of a setting that takes one, given its variable, if it has one, and all its flags.
func (s Settings) Option(env string, flags ...string) (string, bool) {
	for at, arg := range slices.Backward(s.args) {
		name, value, joined := strings.Cut(arg, "=")
		switch {
		case !slices.Contains(flags, flagName(name)):
		case joined:
			return value, true
		case at+1 < len(s.args):
			return s.args[at+1], true
		}
	}
	if value, ok := lookup(s.env, env); ok {
		return value, true
	}
	keys := []string{env}
	for _, flag := range flags {
		keys = append(keys, strings.TrimLeft(flag, "-"))
	}
	entry, ok := s.fromFiles(keys...)
	return entry.value, ok
}

// Options returns the values of a setting to which each source and each use of its flag adds.
func (s Settings) Options(env, flag string) (values []string) {
	sources := []Settings{{sections: s.sections}, {env: s.env}}
	for at, arg := range s.args {
		if name, _, _ := strings.Cut(arg, "="); flagName(name) == flag {
			sources = append(sources, Settings{args: s.args[at:min(at+2, len(s.args))]})
		}
	}
	for _, source := range sources {
		if value, ok := source.Option(env, flag); ok {
			values = append(values, value)
		}
	}
	return values
}

// Enabled reads a setting that is off by default, and whose flags take no value.
func (s Settings) Enabled(env string, flags ...string) bool {
	value, _ := Settings{env: s.env, sections: s.sections}.Option(env, flags...)
	return isTrue(value) || slices.ContainsFunc(s.args, func(arg string) bool { return slices.Contains(flags, flagName(arg)) })
}

// turnedOff reads a setting that is on by default, and has the flags --NAME and --no-NAME.
func (s Settings) turnedOff(env, name string) bool {
	for _, arg := range slices.Backward(s.args) {
		if flag := flagName(arg); flag == "--"+name || flag == "--no-"+name {
			return flag != "--"+name
		}
	}
	if _, ok := lookup(s.env, envPrefix+"NO_"+env); ok { // whatever its value
		return true
	}
	if value, ok := lookup(s.env, envPrefix+env); ok {
		return !isTrue(value)
	}
	// In a file only the flag's negative form is inverted, not the variable's.
	entry, ok := s.fromFiles(name, "no-"+name, envPrefix+env, envPrefix+"NO_"+env)
	return ok && isTrue(entry.value) == (entry.key == "no-"+name)
}

// fromFiles returns the entry in force among those with one of the keys.
func (s Settings) fromFiles(keys ...string) (found entry, ok bool) {
	for _, e := range slices.Concat(s.sections...) {
		if slices.Contains(keys, e.key) {
			found, ok = e, true
		}
	}
	return found, ok
}

const envPrefix = "LLAMA_ARG_"

func lookup(env []string, name string) (string, bool) {
	for _, variable := range env {
		if value, ok := strings.CutPrefix(variable, name+"="); ok && name != "" {
			return value, true
		}
	}
	return "", false
}

// flagName allows underscores in a long flag, as the engine does on its command line but not in a file.
func flagName(arg string) string {
	if strings.HasPrefix(arg, "--") {
		return strings.ReplaceAll(arg, "_", "-")
	}
	return arg
}

func isTrue(value string) bool { return slices.Contains([]string{"on", "enabled", "true", "1"}, value) }

func number[N int | float64](s Settings, fallback N, env string, flags ...string) N {
	text, _ := s.Option(env, flags...)
	return leadingNumber(text, fallback)
}

// leadingNumber ignores what follows the number, as C++'s stoi and stof do.
func leadingNumber[N int | int64 | float64](text string, fallback N) N {
	verb := "%d"
	if _, isFloat := any(fallback).(float64); isFloat {
		verb = "%g"
	}
	var n N
	if _, err := fmt.Sscanf(text, verb, &n); err != nil {
		return fallback
	}
	return n
}
