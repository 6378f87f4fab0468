package llamacpp

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/cespare/xxhash/v2"

	"rekindle/backend"
	"rekindle/backend/llamacpp/internal/settings"
	"rekindle/backend/process"
)

// MemoryTierVariable is 1 in the environment of an engine whose RAM cache rekindle has turned off, and is to stand in for.
// A wrapper script can still turn that cache on again with a flag of its own.
const MemoryTierVariable = "REKINDLE_MEMORY_TIER"

// managers start llama-servers of their own, which rekindle cannot reach and which need their RAM cache.
var managers = []string{"ollama", "llama-swap"}

// DefaultSlotDir is the slot folder of a backend that has a command and no slot_dir, under the cache directory dir.
func DefaultSlotDir(c backend.Config, dir string) string {
	if absolute, err := filepath.Abs(dir); err == nil { // the engine may have another working directory
		dir = absolute
	}
	return filepath.Join(dir, fmt.Sprintf("slots-%08x", uint32(xxhash.Sum64String(c.Name()))))
}

// launch gives a command a slot folder and, while rekindle is saving, turns its RAM cache off, so that there is one cache
// and not two. What the user has set stays. The folder is there without saving too: the engine erases no slot without one.
func launch(c backend.Config, dir string, persist bool) backend.Command {
	command := backend.Command{Args: slices.Clone(c.Command)}
	if len(c.Command) == 0 || slices.Contains(managers, process.ProgramName(c.Command[0])) {
		return command
	}
	server := serverAt(c.Command)
	own := settingsOf(c.Command, server)
	set := func(asFlag bool, flag, variable, value string) {
		if asFlag {
			command.Args = append(command.Args, flag, value)
		} else {
			command.Env = append(command.Env, variable+"="+value)
		}
	}
	if own.SlotDir == "" {
		slots := cmp.Or(c.SlotDir, DefaultSlotDir(c, dir))
		if os.MkdirAll(slots, 0o700) != nil { // the engine would not start, and the adapter will say why nothing is saved
			return command
		}
		set(server >= 0, "--slot-save-path", "LLAMA_ARG_SLOT_SAVE_PATH", slots)
	}
	if persist && !own.CacheRAMSet && !own.NoSlots {
		// A router's flag would override a model's preset, and a variable does not. A guest is not started
		// again if it refuses a flag, and an old build ignores the variable.
		_, hasPresets := own.Option("LLAMA_ARG_MODELS_PRESET", "--models-preset")
		set(server >= 0 && !hasPresets && c.Guest == "", "--cache-ram", "LLAMA_ARG_CACHE_RAM", "0")
		command.Env = append(command.Env, MemoryTierVariable+"=1")
	}
	return command
}

// serverAt returns where llama-server's own command line begins, or -1. After any program that is not known to be
// transparent, the name may be a container's or a service's, or the engine may not see this machine's folders.
func serverAt(command []string) int {
	if at := process.ProgramAt(command); at >= 0 && process.ProgramName(command[at]) == "llama-server" {
		return at
	}
	return -1
}

// settingsOf reads what a command would run with, counting the variables that it sets itself, as through env.
func settingsOf(command []string, server int) settings.Settings {
	var env []string
	for _, arg := range command {
		if name, _, ok := strings.Cut(arg, "="); ok && name == strings.ToUpper(name) {
			env = append(env, arg)
		}
	}
	return settings.Read(process.Info{Args: command[max(server, 0):], Env: append(env, process.Environ(command)...)})
}
