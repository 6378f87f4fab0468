package config

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"regexp"
	"sort"
	"strconv"
	"strings"

	"github.com/dustin/go-humanize"
	"github.com/pelletier/go-toml/v2"
	"github.com/pelletier/go-toml/v2/unstable"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"rekindle/backend"
)

const maxConfigBytes = 4 << 20

// tomlFile is a file that has been decoded, kept to give a bad value its line.
type tomlFile struct {
	path string
	text []byte
}

// readTOML decodes a file strictly. Its errors name the line, and never quote the file, which may hold keys.
func readTOML(path string, into any) (*tomlFile, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, fmt.Errorf("cannot read the config: %w", err)
	}
	defer f.Close()
	text, err := io.ReadAll(transform.NewReader(io.LimitReader(f, maxConfigBytes+1), unicode.BOMOverride(transform.Nop)))
	switch {
	case err != nil:
		return nil, fmt.Errorf("cannot read the config: %w", err)
	case len(text) > maxConfigBytes:
		return nil, fmt.Errorf("%s is over %s, so it is hardly a config file", path, humanize.IBytes(maxConfigBytes))
	}
	file := &tomlFile{path, text}
	decode := func(text []byte) error {
		return toml.NewDecoder(bytes.NewReader(text)).DisallowUnknownFields().Decode(into)
	}
	err = decode(text)
	if unknown, ok := errors.AsType[*toml.StrictMissingError](err); ok {
		line, _ := unknown.Errors[0].Position()
		return nil, file.errorAt(line, "unknown key %s; config.toml in the repository lists them all", strings.Join(unknown.Errors[0].Key(), "."))
	}
	if err == nil {
		return file, nil
	}
	var line int
	if bad, ok := errors.AsType[*toml.DecodeError](err); ok {
		line, _ = bad.Position()
	} else {
		// The decoder gives no place for some errors: it is the first line up to which the file fails the same way.
		lines := bytes.SplitAfter(text, []byte("\n"))
		line = sort.Search(len(lines), func(n int) bool { return fmt.Sprint(decode(bytes.Join(lines[:n], nil))) == err.Error() })
	}
	return nil, file.errorAt(line, "%s", file.keyOn(line)+explainTOML(err.Error()))
}

var wrongType = regexp.MustCompile(`cannot decode TOML (.+) into .* of type (\S+)$`)

// explainTOML puts the decoder's talk of Go types in the file's own terms.
func explainTOML(message string) string {
	m := wrongType.FindStringSubmatch(message)
	if m == nil {
		return strings.TrimPrefix(message, "toml: ")
	}
	wanted, known := map[string]string{
		"bool": "true or false, without quotes", "*bool": "true or false, without quotes", "int": "a whole number",
		"string": "text in quotes", "[]string": `a list, such as ["a", "b"]`, "map[string]string": `a table, such as { a = "b" }`,
	}[m[2]]
	if !known {
		wanted = "something else; config.toml in the repository has an example"
	}
	return fmt.Sprintf("is a TOML %s, and must be %s", m[1], wanted)
}

func (f *tomlFile) errorAt(line int, format string, args ...any) error {
	return fmt.Errorf("%s, line %d: %s", f.path, line, fmt.Sprintf(format, args...))
}

// valueError is a well-formed value that makes no sense. key is dotted, with the index of each [[table]].
type valueError struct{ key, problem string }

func badValue(key, format string, args ...any) error {
	return valueError{key, fmt.Sprintf(format, args...)}
}

var tableIndex = regexp.MustCompile(`\.\d+`)

func (e valueError) Error() string { return tableIndex.ReplaceAllString(e.key, "") + ": " + e.problem }

// locate gives a valueError the line of its key or, if that is missing, of its table.
func (f *tomlFile) locate(err error) error {
	bad, ok := errors.AsType[valueError](err)
	if !ok {
		return err
	}
	lines := f.lines()
	for key := bad.key; ; key = key[:strings.LastIndex(key, ".")] {
		if line, found := lines[key]; found {
			return f.errorAt(line, "%v", bad)
		}
		if !strings.Contains(key, ".") {
			return bad
		}
	}
}

func (f *tomlFile) keyOn(line int) string {
	for key, at := range f.lines() {
		if at == line {
			return valueError{key: key}.Error()
		}
	}
	return ""
}

// lines maps each key and table to its line.
func (f *tomlFile) lines() map[string]int {
	lines, counts, table := map[string]int{}, map[string]int{}, ""
	var parser unstable.Parser
	for parser.Reset(f.text); parser.NextExpression(); {
		node, line := parser.Expression(), 0
		var parts []string
		for keys := node.Key(); keys.Next(); {
			parts, line = append(parts, strings.ToLower(string(keys.Node().Data))), parser.Shape(keys.Node().Raw).Start.Line
		}
		name := strings.Join(parts, ".")
		if node.Kind == unstable.KeyValue {
			lines[table+name] = line
			continue
		}
		if node.Kind == unstable.ArrayTable {
			counts[name]++
			name += "." + strconv.Itoa(counts[name]-1)
		}
		lines[name], table = line, name+"."
	}
	return lines
}

// ByteSize reads "20GiB", "500 MB" or a number of bytes.
type ByteSize int64

// UnmarshalText implements encoding.TextUnmarshaler.
func (s *ByteSize) UnmarshalText(text []byte) error {
	n, err := humanize.ParseBytes(string(text))
	// A comma may be a decimal point or group thousands, and ParseBytes would just drop it.
	if err != nil || n > math.MaxInt64/4 || bytes.ContainsRune(text, ',') {
		return fmt.Errorf(`%q is no size; write one such as "20GiB" or "1.5GB"`, text)
	}
	*s = ByteSize(n)
	return nil
}

// Duration reads "90s", "12h" or "30d".
type Duration backend.Duration

// UnmarshalText implements encoding.TextUnmarshaler.
func (d *Duration) UnmarshalText(text []byte) error {
	return (*backend.Duration)(d).UnmarshalText(text)
}
