// Package report writes the benchmark's results as a terminal table, JSON, CSV,
// Markdown, a self-contained HTML page or a plot.
//
// Invariants: every format carries the method. A label is text in every format:
// never markup, a formula or a terminal code. JSON holds all that the others
// show, so any of them can be made again from it.
package report

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"

	"github.com/tidwall/gjson"
	"github.com/tidwall/sjson"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

const maxSavedBytes = 64 << 20

// Report is a *States, a *Traffic, a *Sizing, a *Fleet or a *Sweep.
type Report interface {
	kind() string
	page() page
}

// page is a report, laid out.
type page struct {
	title  string
	method Method
	tables []table
	data   table // for CSV: every figure, a row a measurement
	plot   *chart
}

type table struct {
	Title  string
	Header []string
	Rows   [][]cell
	Notes  []string // below it
}

func (t *table) add(cells ...cell) { t.Rows = append(t.Rows, cells) }

func (t *table) note(format string, args ...any) {
	t.Notes = append(t.Notes, fmt.Sprintf(format, args...))
}

// Format is a file extension, without its dot.
type Format string

// The formats that are printed.
const (
	Text Format = "txt"
	JSON Format = "json"
	CSV  Format = "csv"
)

var writers = map[Format]func(io.Writer, []Report) error{
	Text: writeText, JSON: single(writeJSON), CSV: single(writeCSV), "md": writeMarkdown, "html": writeHTML,
	"svg": single(writeSVG), "png": single(writePNG),
}

func single(write func(io.Writer, Report) error) func(io.Writer, []Report) error {
	return func(w io.Writer, reports []Report) error {
		if len(reports) != 1 {
			return errors.New("this format holds one report; use html, md or txt for several")
		}
		return write(w, reports[0])
	}
}

func formatOf(path string) Format {
	return Format(strings.ToLower(strings.TrimPrefix(filepath.Ext(path), ".")))
}

// CheckPath says, before the work is done, whether a report could be saved there without replacing an input.
func CheckPath(path string, inputs []string) error {
	target, _ := os.Stat(path) // nil, and the same as no file, if it is new
	for _, input := range inputs {
		if source, err := os.Stat(input); err == nil && os.SameFile(source, target) {
			return fmt.Errorf("%s is the input; name another file", path)
		}
	}
	if writers[formatOf(path)] == nil {
		return fmt.Errorf("%s: end the name in .html, .md, .csv, .json, .txt, .svg or .png", path)
	}
	probe, err := os.CreateTemp(filepath.Dir(path), ".report-")
	if err != nil {
		return fmt.Errorf("cannot write %s: %w", path, errors.Unwrap(err))
	}
	return errors.Join(probe.Close(), os.Remove(probe.Name()))
}

// Write writes reports in one format.
func Write(w io.Writer, format Format, reports ...Report) error {
	write := writers[format]
	if write == nil {
		return fmt.Errorf("there is no report format %q", format)
	}
	return write(w, reports)
}

// Save writes reports in the format that the path's extension names.
func Save(path string, reports ...Report) error {
	var whole bytes.Buffer
	if err := Write(&whole, formatOf(path), reports...); err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	return os.WriteFile(path, whole.Bytes(), 0o644)
}

func writeJSON(w io.Writer, r Report) error {
	text, err := json.Marshal(r)
	if err == nil {
		text, err = sjson.SetBytes(text, "kind", r.kind())
	}
	if err != nil {
		return err
	}
	out := json.NewEncoder(w)
	out.SetIndent("", "  ")
	return out.Encode(json.RawMessage(text))
}

// Load reads a report that was saved as JSON.
func Load(path string) (Report, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	text, err := io.ReadAll(io.LimitReader(transform.NewReader(f, unicode.BOMOverride(transform.Nop)), maxSavedBytes))
	if err != nil {
		return nil, err
	}
	if json.Valid(text) {
		for _, r := range []Report{&States{}, &Traffic{}, &Sizing{}, &Fleet{}, &Sweep{}} {
			if r.kind() != gjson.GetBytes(text, "kind").Str {
				continue
			}
			if err := json.Unmarshal(text, r); err != nil {
				return nil, fmt.Errorf("%s: %w", path, err)
			}
			return r, nil
		}
	}
	return nil, fmt.Errorf("%s is not a report; save one with --out FILE.json on replay or sweep", path)
}
