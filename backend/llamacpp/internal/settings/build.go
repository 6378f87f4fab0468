package settings

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"

	"rekindle/backend/process"
)

// ignoresConfigFiles reports whether the engine is a build from before config.ini, such as 9222. No route says so,
// and distributions number their builds as they like. So it looks into the code that parses the engine's flags.
// If that cannot be found, the build is taken for a current one.
func ignoresConfigFiles(p process.Info) bool {
	for _, path := range parserCandidates(p) {
		if holds(path, "LLAMA_ARG_CTX_SIZE") {
			return !holds(path, "config.ini") && !holds(path, "using config file")
		}
	}
	return false
}

var mappedLibrary = regexp.MustCompile(`(?m)/.*/libllama-common[^/\n]*$`)

// parserCandidates lists the files that may hold the parser: a shared library, or else the program itself.
func parserCandidates(p process.Info) []string {
	program := p.Exe
	if program == "" {
		program, _ = exec.LookPath(p.Args[0]) // what is not found holds nothing
	}
	program, _ = filepath.EvalSymlinks(p.Path(program))
	if mapped, err := os.ReadFile(fmt.Sprintf("/proc/%d/maps", p.PID)); err == nil {
		return []string{p.Path(string(mappedLibrary.Find(mapped))), program}
	}
	candidates := []string{program}
	for _, place := range []string{".", "../lib", "../lib64", "../lib/*-linux-*"} {
		libraries, _ := filepath.Glob(filepath.Join(filepath.Dir(program), place, "*llama-common*")) // no match is no file
		candidates = append(candidates, libraries...)
	}
	return candidates
}

// holds reads a file piece by piece, since a program with its GPU kernels can be gigabytes long.
func holds(path, text string) bool {
	file, err := os.Open(path)
	if err != nil {
		return false
	}
	defer file.Close()
	piece := make([]byte, 1<<20)
	for at := int64(0); ; at += int64(len(piece) - len(text)) {
		n, err := file.ReadAt(piece, at)
		if found := bytes.Contains(piece[:n], []byte(text)); found || err != nil {
			return found
		}
	}
}
