package plugin

import (
	"bufio"
	"crypto/sha256"
	"embed"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"

	"rekindle/internal/portable"
)

//go:embed rekindle_store/*.py
var client embed.FS

// Launcher runs a user's Python engine with its plugin.
type Launcher struct {
	Module  string // the plugin's package, which runs the server
	Sources fs.FS  // holds that package's folder
	Base    fs.FS  // holds the folder of another plugin that it builds on, if there is one
	Script  string // the engine's own command, which leads to its Python
}

// Exec replaces this process with the engine, and returns only an error. If python
// is empty, it uses the one that the engine's command runs with.
func (l Launcher) Exec(python string, args []string, env map[string]string) error {
	if python == "" {
		self, _ := os.Executable() // without it, PATH decides
		python = l.interpreter(self)
	}
	command, pythonPath, err := l.command(python, args, os.Getenv("PYTHONPATH"))
	if err != nil {
		return err
	}
	environ := withVariable(os.Environ(), "PYTHONPATH", pythonPath)
	for name, value := range env {
		environ = withVariable(environ, name, value)
	}
	err = syscall.Exec(command[0], command, environ)
	return fmt.Errorf("cannot run %s: %w", command[0], err)
}

// command unpacks the plugin, and returns what runs it. others is the PYTHONPATH so far.
func (l Launcher) command(python string, args []string, others string) (command []string, pythonPath string, err error) {
	if runtime.GOOS == "windows" {
		return nil, "", fmt.Errorf("the plugin for %s needs Linux or macOS; on Windows, run the engine and rekindle in WSL, or use llama.cpp", l.Script)
	}
	path, err := exec.LookPath(python)
	if err != nil {
		return nil, "", fmt.Errorf("%w; name the Python that has %s with --python", err, l.Script)
	}
	sources := []fs.FS{client, l.Sources}
	if l.Base != nil {
		sources = append(sources, l.Base)
	}
	dir, err := unpack(sources...)
	if err != nil {
		return nil, "", fmt.Errorf("cannot unpack the plugin: %w; set XDG_CACHE_HOME or TMPDIR to a writable folder", err)
	}
	if others != "" {
		dir += string(os.PathListSeparator) + others
	}
	return append([]string{path, "-m", l.Module}, args...), dir, nil
}

func withVariable(environ []string, name, value string) []string {
	return append(slices.DeleteFunc(environ, func(entry string) bool { return strings.HasPrefix(entry, name+"=") }), name+"="+value)
}

// findScript prefers the engine in the virtual or conda environment that rekindle
// itself is installed in, which need not be on PATH.
func (l Launcher) findScript(self string) (string, error) {
	bin := filepath.Dir(self)
	isEnvironment := slices.ContainsFunc([]string{"pyvenv.cfg", "conda-meta"}, func(marker string) bool {
		_, err := os.Stat(filepath.Join(filepath.Dir(bin), marker))
		return err == nil
	})
	if script, err := exec.LookPath(filepath.Join(bin, l.Script)); err == nil && isEnvironment {
		return script, nil
	}
	return exec.LookPath(l.Script)
}

// interpreter finds the Python of a virtual environment, pipx or uv install from its script.
func (l Launcher) interpreter(self string) string {
	script, _ := l.findScript(self) // with none, it is the Python on PATH
	return interpreterOf(script)
}

func interpreterOf(script string) string {
	const fallback = "python3"
	if script == "" {
		return fallback
	}
	if file, err := os.Open(script); err == nil {
		defer file.Close()
		line, _ := bufio.NewReader(file).ReadSlice('\n') // a program that is no script has no such line
		if named, ok := strings.CutPrefix(strings.TrimSpace(string(line)), "#!"); ok && strings.HasPrefix(filepath.Base(named), "python") {
			if _, err := os.Stat(named); err == nil {
				return named
			}
		}
	}
	// A long or spaced path gets a shell line in place of a plain #!.
	if script, err := filepath.EvalSymlinks(script); err == nil {
		if sibling, err := exec.LookPath(filepath.Join(filepath.Dir(script), fallback)); err == nil {
			return sibling
		}
	}
	return fallback
}

// unpack writes Python packages to a folder named for their content, so that a running engine's never change.
func unpack(sources ...fs.FS) (string, error) {
	files, digest := map[string][]byte{}, sha256.New()
	for _, source := range sources {
		names, err := fs.Glob(source, "*/*.py")
		if err != nil {
			return "", err
		}
		for _, name := range names {
			if files[name], err = fs.ReadFile(source, name); err != nil {
				return "", err
			}
			fmt.Fprintf(digest, "%q%q", name, files[name])
		}
	}
	caches, err := os.UserCacheDir()
	if err == nil {
		dir := filepath.Join(caches, "rekindle-plugins", hex.EncodeToString(digest.Sum(nil)[:8]))
		if err = writeFiles(dir, files); err == nil {
			return dir, nil
		}
	}
	dir, tempErr := os.MkdirTemp("", "rekindle-plugin-")
	if tempErr != nil {
		return "", errors.Join(err, tempErr)
	}
	return dir, writeFiles(dir, files)
}

func writeFiles(dir string, files map[string][]byte) error {
	for name, content := range files {
		path := filepath.Join(dir, name)
		if there, err := os.ReadFile(path); err == nil && slices.Equal(there, content) {
			continue
		}
		if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
			return err
		}
		// Replaced whole, because another engine may be starting from the same folder.
		if err := portable.ReplaceFile(path, content); err != nil {
			return err
		}
	}
	return nil
}
