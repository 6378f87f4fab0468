package plugin

import (
	"cmp"
	"encoding/json"
	"fmt"
	"os/exec"
	"slices"
	"strconv"
	"strings"

	"rekindle/backend"
	"rekindle/backend/process"
)

// CommandLine is a user's command for a Python engine, as `rekindle run` reads it.
type CommandLine struct {
	launcher Launcher
	wrappers []string // such as env and nice
	program  []string // up to the server's own arguments
	isPython bool     // the program is `python -m MODULE`, and no script
	args     []string
	// Moves lists the flags beside --host and --port that rekindle takes over from the engine.
	Moves []string
}

// Read returns nil unless the command starts in one of these ways, each a script or a module with any subcommand.
func (l Launcher) Read(command []string, spellings ...string) *CommandLine {
	at := process.ProgramAt(command)
	if at < 0 {
		return nil
	}
	words, skipped := slices.Clone(command[at:]), 0
	if words[0] = process.ProgramName(words[0]); strings.HasPrefix(words[0], "python") && len(words) > 2 && words[1] == "-m" {
		words, skipped = words[2:], 2
	}
	for _, spelling := range spellings {
		start := strings.Fields(spelling)
		if len(words) >= len(start) && slices.Equal(words[:len(start)], start) {
			end := at + skipped + len(start)
			return &CommandLine{launcher: l, wrappers: command[:at], program: command[at:end], isPython: skipped > 0, args: command[end:]}
		}
	}
	return nil
}

// isFlag allows what argparse does: a flag cut short, and in vLLM underscores.
func isFlag(arg, flag string) bool {
	const shortest = len("--po")
	return len(arg) >= shortest && strings.HasPrefix(flag, strings.ReplaceAll(arg, "_", "-"))
}

// Values returns those of a flag's last use. It is nil if the flag is not there.
func (c *CommandLine) Values(flag string) (values []string) {
	for at, arg := range c.args {
		name, value, joined := strings.Cut(arg, "=")
		if rest := c.args[at+1:]; joined && isFlag(name, flag) {
			values = []string{value}
		} else if isFlag(name, flag) {
			values = rest
			if next := slices.IndexFunc(rest, func(arg string) bool { return strings.HasPrefix(arg, "-") }); next >= 0 {
				values = rest[:next]
			}
		}
	}
	return values
}

// Value is the first of Values, or "".
func (c *CommandLine) Value(flag string) string {
	if values := c.Values(flag); len(values) > 0 {
		return values[0]
	}
	return ""
}

// Getenv counts the variables that the command sets itself, as through env.
func (c *CommandLine) Getenv(name string) string {
	value, _ := process.Info{Env: slices.Concat(c.wrappers, process.Environ(slices.Concat(c.wrappers, c.program)))}.Option(name)
	return value
}

// Relocation has the engine run with its plugin. host and port are where it listens unless its flags say otherwise.
func (c *CommandLine) Relocation(host, port string) (*backend.Relocation, error) {
	if c.Values("--help") != nil || c.Values("--version") != nil || slices.Contains(c.args, "-h") {
		return &backend.Relocation{Bare: true}, nil
	}
	address, err := backend.ListenTCP(cmp.Or(c.Value("--host"), host), cmp.Or(c.Value("--port"), port))
	if err != nil {
		return nil, err
	}
	python, err := exec.LookPath(c.program[0])
	if err != nil {
		return nil, fmt.Errorf("%w; install it, or give its full path", err)
	}
	if !c.isPython {
		python = interpreterOf(python)
	}
	launcher, pythonPath, err := c.launcher.command(python, nil, c.Getenv("PYTHONPATH"))
	if err != nil {
		return &backend.Relocation{Bare: true, WhyBare: err.Error()}, nil
	}
	moves := append([]string{"--host", "--port"}, c.Moves...)
	rest := process.WithoutOptions(c.args, func(arg string) bool {
		return slices.ContainsFunc(moves, func(flag string) bool { return isFlag(arg, flag) })
	})
	return &backend.Relocation{Listen: []backend.Listen{address}, Command: func(at backend.Private, keep bool) backend.Moved {
		args := slices.Concat(rest, []string{"--host", "127.0.0.1", "--port", strconv.Itoa(at.Port)})
		if !keep {
			return backend.Moved{Command: backend.Command{Args: slices.Concat(c.wrappers, c.program, args)}}
		}
		bare, _ := json.Marshal(slices.Concat(c.program, args)) // strings
		// The path is set after the wrappers, which may set one of their own.
		withPlugin := slices.Concat(c.wrappers, []string{"/usr/bin/env", "PYTHONPATH=" + pythonPath}, launcher, args)
		return backend.Moved{Command: backend.Command{Args: withPlugin, Env: []string{
			"REKINDLE_STORE=" + at.CacheDir, "REKINDLE_BACKEND=" + at.Config.URL, "REKINDLE_BARE_COMMAND=" + string(bare),
		}}}
	}}, nil
}
