package trace

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

var (
	traceName = regexp.MustCompile(`(?i)^[^.].*\.(json|jsonl|ndjson)(\.gz|\.zstd?)?$`)
	digits    = regexp.MustCompile(`\d+`)
)

// listFiles gives the file itself or, for a folder, the traces in it by name, and their size together.
func listFiles(path string) (names []string, size int64, err error) {
	info, err := os.Stat(path)
	if err != nil {
		return nil, 0, err
	}
	if !info.IsDir() {
		return []string{path}, info.Size(), nil
	}
	entries, err := os.ReadDir(path)
	if err != nil {
		return nil, 0, err
	}
	sortKeys := map[string]string{} // in which 2 comes before 10
	for _, entry := range entries {
		if !traceName.MatchString(entry.Name()) {
			continue
		}
		name := filepath.Join(path, entry.Name())
		info, err := os.Stat(name)
		if err != nil {
			return nil, 0, err
		}
		if info.Mode().IsRegular() {
			names, size = append(names, name), size+info.Size()
			sortKeys[name] = digits.ReplaceAllStringFunc(entry.Name(), func(n string) string { return fmt.Sprintf("%020s", n) })
		}
	}
	if len(names) == 0 {
		return nil, 0, fmt.Errorf("the folder %s has no .json, .jsonl or .ndjson file; give the folder that has, or one file", path)
	}
	slices.SortStableFunc(names, func(a, b string) int { return strings.Compare(sortKeys[a], sortKeys[b]) })
	return names, size, nil
}

// files gives the records of one file after another.
type files struct {
	unread []string
	open   func(name string) (io.ReadCloser, error)

	name      string
	file      io.Closer
	closeText func()
	records   *splitter // nil between two files
}

// place is where a record starts.
type place struct {
	file string
	line int
}

func (p place) fault(cause error) error { return fmt.Errorf("%s: line %d: %w", p.file, p.line, cause) }

// next returns io.EOF after the last record of the last file.
func (f *files) next() ([]byte, place, error) {
	for {
		if f.records == nil {
			if err := f.openNext(); err != nil {
				return nil, place{}, err
			}
		}
		record, line, err := f.records.next()
		at := place{f.name, line}
		switch {
		case err == nil:
			return record, at, nil
		case !errors.Is(err, io.EOF):
			return nil, at, at.fault(err)
		}
		f.close()
	}
}

func (f *files) openNext() error {
	if len(f.unread) == 0 {
		return io.EOF
	}
	f.name, f.unread = f.unread[0], f.unread[1:]
	file, err := f.open(f.name)
	if err != nil {
		return fmt.Errorf("cannot read the trace: %w", err)
	}
	text, closeText, err := openText(file)
	if err != nil {
		file.Close()
		return fmt.Errorf("%s: %w", f.name, err)
	}
	f.file, f.closeText, f.records = file, closeText, newSplitter(text)
	return nil
}

func (f *files) close() {
	if f.records != nil {
		f.closeText()
		f.file.Close()
		f.records = nil
	}
}
