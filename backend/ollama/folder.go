package ollama

import (
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"

	"github.com/cespare/xxhash/v2"
)

const (
	// serverName is the program that Ollama starts for each GGUF model.
	serverName   = "llama-server"
	mirrorPrefix = "ollama-links-"
	// originName is a mirror's link to the ollama that it was made from.
	originName = "origin"
)

// installation is Ollama as its makers or a package manager laid it out.
type installation struct {
	program string // with its links resolved, as Ollama sees itself
	lib     string // the folder that has llama-server and the GPU libraries
}

func (i installation) server() string { return filepath.Join(i.lib, serverName) }

// findInstallation looks where Ollama itself looks.
func findInstallation(command string) (installation, error) {
	program, err := exec.LookPath(command)
	if err == nil {
		program, err = filepath.Abs(program)
	}
	if err == nil {
		program, err = filepath.EvalSymlinks(program)
	}
	if err != nil {
		return installation{}, err
	}
	places := []string{"../lib/ollama", "lib/ollama", "build/lib/ollama"}
	if runtime.GOOS == "darwin" {
		places = []string{"lib/ollama", "../lib/ollama", "build/lib/ollama", "."}
	}
	for _, place := range places {
		found := installation{program, filepath.Join(filepath.Dir(program), place)}
		if _, err := os.Stat(found.server()); err == nil {
			return found, nil
		}
	}
	return installation{}, fmt.Errorf("%s has no %s in ../lib/ollama; install Ollama 0.30 or later, and if this is a wrapper, give the program that it starts", program, serverName)
}

// mirror makes a folder under dir that looks like the installation, except that its llama-server is standIn.
// It returns the ollama in that folder. The folder serves every later start, until the installation changes.
func (i installation) mirror(dir, standIn string) (program string, err error) {
	entries, err := os.ReadDir(i.lib)
	if err != nil {
		return "", err
	}
	info, err := os.Stat(i.program)
	if err != nil {
		return "", err
	}
	version := fmt.Sprint(info.Size(), info.ModTime().UnixNano())
	for _, entry := range entries {
		version += "/" + entry.Name()
	}
	prefix := fmt.Sprintf("%s%08x-", mirrorPrefix, uint32(xxhash.Sum64String(i.program+"\x00"+standIn)))
	name := fmt.Sprintf("%s%08x", prefix, uint32(xxhash.Sum64String(version)))
	folder := filepath.Join(dir, name)
	program = filepath.Join(folder, "bin", "ollama")

	if err := os.MkdirAll(dir, 0o700); err != nil {
		return "", err
	}
	siblings, _ := os.ReadDir(dir) // what cannot be listed stays
	for _, sibling := range siblings {
		other := filepath.Join(dir, sibling.Name())
		if other != folder && (strings.HasPrefix(sibling.Name(), prefix) || isAbandoned(other)) {
			_ = os.RemoveAll(other) // it only takes room
		}
	}
	// Each step leaves alone what is there, so a folder that was half made, or half deleted, is completed.
	lib := filepath.Join(folder, "lib", "ollama")
	if err := errors.Join(os.MkdirAll(lib, 0o700), os.MkdirAll(filepath.Dir(program), 0o700)); err != nil {
		return "", err
	}
	links := map[string]string{filepath.Join(folder, originName): i.program}
	for _, entry := range entries {
		links[filepath.Join(lib, entry.Name())] = filepath.Join(i.lib, entry.Name())
	}
	links[filepath.Join(lib, serverName)] = standIn
	for link, target := range links {
		if err := os.Symlink(target, link); err != nil && !errors.Is(err, os.ErrExist) {
			return "", err
		}
	}
	// Ollama would follow a symbolic link back to its installation. A hard link fails across disks, and for another user's file.
	if _, missing := os.Stat(program); missing != nil && os.Link(i.program, program) != nil {
		if err := copyProgram(i.program, program); err != nil {
			return "", err
		}
	}
	return exec.LookPath(program) // it fails on a disk that is mounted noexec
}

// isAbandoned reports whether folder is the mirror of an Ollama or a rekindle that is gone. Homebrew, Nix and uvx give
// each version a path of its own, and each mirror holds a whole ollama.
func isAbandoned(folder string) bool {
	dangles := func(link string) bool {
		_, linkErr := os.Lstat(filepath.Join(folder, link))
		_, err := os.Stat(filepath.Join(folder, link))
		return linkErr == nil && errors.Is(err, os.ErrNotExist)
	}
	return strings.HasPrefix(filepath.Base(folder), mirrorPrefix) && (dangles(originName) || dangles("lib/ollama/"+serverName))
}

// isMirrored reports whether program is one that mirror returned.
func isMirrored(program string) bool {
	return strings.HasPrefix(filepath.Base(filepath.Dir(filepath.Dir(program))), mirrorPrefix)
}

func copyProgram(from, to string) error {
	source, err := os.Open(from)
	if err != nil {
		return err
	}
	defer source.Close()
	part, err := os.CreateTemp(filepath.Dir(to), "part-")
	if err != nil {
		return err
	}
	defer os.Remove(part.Name())
	_, err = io.Copy(part, source)
	if err := errors.Join(err, part.Chmod(0o700), part.Sync(), part.Close()); err != nil {
		return err
	}
	return os.Rename(part.Name(), to)
}
