package process

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

var (
	// transparent programs run the command that follows their own arguments, with the same files and as the same user.
	transparent = []string{"env", "nice", "ionice", "chrt", "taskset", "numactl", "prlimit", "nohup", "stdbuf", "time", "timeout", "caffeinate"}
	// ownArgument matches what such a program takes before that command: a flag, a number or a list of them, or a variable.
	ownArgument = regexp.MustCompile(`^(-|\d|\w+=)`)
)

// ProgramName is a program's name without its folder and ".exe".
func ProgramName(path string) string { return strings.TrimSuffix(filepath.Base(path), ".exe") }

// ProgramAt returns where a command line's own program stands, after any such as env and nice, or -1.
func ProgramAt(command []string) int {
	for i, arg := range command {
		if i > 1 && unsets(command[i-1]) {
			continue
		}
		if (i == 0 || !ownArgument.MatchString(arg)) && !slices.Contains(transparent, ProgramName(arg)) {
			return i
		}
	}
	return -1
}

func unsets(arg string) bool { return arg == "-u" || arg == "--unset" }

// Environ returns this process's variables, without those that `env -u` takes away from the command's own program.
func Environ(command []string) []string {
	env := os.Environ()
	for i := 1; i < ProgramAt(command); i++ {
		if unsets(command[i-1]) {
			env = slices.DeleteFunc(env, func(variable string) bool { return strings.HasPrefix(variable, command[i]+"=") })
		}
	}
	return env
}

// WithoutOptions returns the arguments without the flags that match, each of which takes one value.
func WithoutOptions(args []string, matches func(flag string) bool) (rest []string) {
	for i := 0; i < len(args); i++ {
		if flag, _, joined := strings.Cut(args[i], "="); !matches(flag) {
			rest = append(rest, args[i])
		} else if !joined {
			i++
		}
	}
	return rest
}
