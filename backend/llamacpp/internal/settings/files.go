package settings

import (
	"cmp"
	"fmt"
	"os"
	"os/user"
	"path/filepath"
	"runtime"
	"time"

	"rekindle/backend/process"
	"rekindle/internal/portable"
)

// systemDir holds the llama.cpp folder of all users, except on Windows. Tests replace it.
var systemDir = "/etc"

// readConfigFiles returns what it can read beside the first problem.
func readConfigFiles(p process.Info) (sections []section, problem error) {
	started := p.StartTime()
	for _, path := range configPaths(p, runtime.GOOS) {
		read, err := readConfigFile(p.Path(path))
		if p.PID != 0 && changedSince(p.Path(path), started) {
			err = fmt.Errorf("%s may have been changed, made or removed since llama-server started; restart llama-server", path)
		}
		sections, problem = append(sections, read...), cmp.Or(problem, err)
	}
	if (sections != nil || problem != nil) && ignoresConfigFiles(p) {
		return nil, nil
	}
	return sections, problem
}

// configPaths lists the files that the engine looks for, in its order. macOS has the same places as Linux.
func configPaths(p process.Info, goos string) (paths []string) {
	env := p.Env
	if len(env) == 0 { // the system hides it, and rekindle runs as the same user
		env = os.Environ()
	}
	get := func(name string) string { value, _ := lookup(env, name); return value }
	dirs := []string{cmp.Or(get("ProgramData"), get("PROGRAMDATA")), get("APPDATA")}
	if goos != "windows" {
		home := get("HOME")
		if me, err := user.Current(); home == "" && err == nil {
			home = me.HomeDir
		}
		dirs = []string{systemDir, cmp.Or(get("XDG_CONFIG_HOME"), filepath.Join(home, ".config"))}
	}
	for _, dir := range dirs {
		if dir != "" {
			paths = append(paths, filepath.Join(dir, "llama.cpp", "config.ini"))
		}
	}
	return paths
}

func readConfigFile(path string) ([]section, error) {
	if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() {
		return nil, nil //nolint:nilerr // the engine, too, passes over what it cannot find
	}
	text, err := os.ReadFile(path)
	if err != nil {
		return nil, fmt.Errorf("%w; let rekindle's user read it", err)
	}
	sections, err := parseINI(string(text))
	if err != nil {
		return nil, fmt.Errorf("%s: %w; correct it, and restart llama-server", path, err)
	}
	return sections, nil
}

// changedSince reports whether the file, or its absence, is newer than a time. The folder's time counts only where the file's
// own cannot tell, since it changes with every file beside it. A removal of the whole folder goes unseen: the folder above,
// such as ~/.config, changes all day.
func changedSince(path string, since time.Time) bool {
	suspects := []string{path}
	_, missing := os.Stat(path)
	folder, err := os.Lstat(filepath.Dir(path))
	// On Windows, a file that is moved into place keeps its old time.
	if missing != nil || runtime.GOOS == "windows" || err == nil && !folder.IsDir() {
		suspects = append(suspects, filepath.Dir(path))
	}
	for _, suspect := range suspects {
		target, _ := filepath.EvalSymlinks(suspect) // what is not there has no time
		if portable.Changed(suspect).After(since) || portable.Changed(target).After(since) {
			return true
		}
	}
	return false
}
