package sweep

import (
	"bytes"
	"cmp"
	"encoding/csv"
	"errors"
	"fmt"
	"io"
	"maps"
	"math"
	"os"
	"reflect"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	utf "golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"rekindle/bench"
)

const (
	maxFileBytes  = 16 << 20
	maxTitleLines = 20
)

// readText reads a small file, without its byte order mark and with plain line ends.
func readText(path string) ([]byte, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	text, err := io.ReadAll(io.LimitReader(transform.NewReader(f, utf.BOMOverride(transform.Nop)), maxFileBytes+1))
	if err != nil {
		return nil, err
	}
	if len(text) > maxFileBytes {
		return nil, fmt.Errorf("%s is over the limit of %d MiB", path, maxFileBytes>>20)
	}
	text = bytes.ReplaceAll(bytes.ReplaceAll(text, []byte("\r\n"), []byte("\n")), []byte("\r"), []byte("\n"))
	for i, line := range bytes.Split(text, []byte("\n")) {
		if !utf8.Valid(line) || bytes.IndexByte(line, 0) >= 0 {
			return nil, fmt.Errorf("%s: line %d: this is not UTF-8 text; save the file as UTF-8", path, i+1)
		}
	}
	return bytes.TrimRight(text, "\x1a"), nil
}

// ReadCSV reads recorded figures, by depth if it has that column. It ignores
// the columns that Rank computes.
func ReadCSV(path string) ([]Depth, error) {
	text, err := readText(path)
	if err != nil {
		return nil, err
	}
	depths, err := parseCSV(text)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return depths, nil
}

// columnNames maps a header, in lower case and without punctuation, to a column.
var columnNames = map[string]string{
	"quant": "quant", "quantization": "quant", "quantisation": "quant",
	"ctx": "ctx", "context": "ctx", "contextsize": "ctx", "kv": "kv", "kvtype": "kv", "regime": "regime",
	"tps": "tps", "tpsp50": "tps", "tpsp95": "tps_p95",
	"ttftms": "ttft_ms", "ttft": "ttft_ms", "ttftp95ms": "ttft_p95_ms", "ttftmsp95": "ttft_p95_ms", "ttftp95": "ttft_p95_ms",
	"itlms": "itl_ms", "itl": "itl_ms", "ppl": "ppl", "perplexity": "ppl",
	"trials": "trials", "depth": "depth", "error": "error",
	"tpssd": "tps_sd", "ttftsdms": "ttft_sd_ms", "prefixttftms": "prefix_ttft_ms", "restartttftms": "restart_ttft_ms",
	"kvbytespertoken": "kv_bytes_per_token",
}

var requiredColumns = []string{"quant", "ctx", "kv", "tps", "ttft_ms"}

func (r *Row) figures() map[string]*float64 {
	return map[string]*float64{
		"tps": &r.TPS, "tps_p95": &r.TPSP95, "ttft_ms": &r.TTFT, "ttft_p95_ms": &r.TTFTP95, "itl_ms": &r.ITL, "ppl": &r.PPL,
		"tps_sd": &r.TPSStdDev, "ttft_sd_ms": &r.TTFTStdDev, "prefix_ttft_ms": &r.PrefixTTFT, "restart_ttft_ms": &r.RestartTTFT,
		"kv_bytes_per_token": &r.KVBytes,
	}
}

func columnOf(header string) string {
	return columnNames[strings.Map(func(r rune) rune {
		if unicode.IsLetter(r) || unicode.IsDigit(r) || r == '%' { // "TPS%" is not "TPS"
			return unicode.ToLower(r)
		}
		return -1
	}, header)]
}

// sheet is the part of a CSV file from its header on.
type sheet struct {
	separator rune
	columns   []string // "" for one that is ignored
	width     int      // up to the last header that is not empty
	records   []record
}

type record struct {
	line  int
	cells map[string]string
}

func newReader(text []byte, separator rune) *csv.Reader {
	r := csv.NewReader(bytes.NewReader(text))
	r.Comma, r.FieldsPerRecord, r.TrimLeadingSpace = separator, -1, separator != '\t'
	return r
}

// findHeader looks for the line, and the separator, that name the most columns.
func findHeader(lines [][]byte) (s sheet, at int, err error) {
	most := 0
	for i, line := range lines[:min(len(lines), maxTitleLines)] {
		for _, separator := range ",;\t|" {
			headers, _ := newReader(line, separator).Read() // a title need not be valid CSV
			var columns []string
			known, width := 0, 0
			for at, header := range headers {
				if strings.TrimSpace(header) != "" {
					width = at + 1
				}
				if columns = append(columns, columnOf(header)); columnOf(header) != "" {
					known++
				}
			}
			if known > most {
				s, at, most = sheet{separator: separator, columns: columns, width: width}, i, known
			}
		}
	}
	for _, name := range requiredColumns {
		if !slices.Contains(s.columns, name) {
			return s, 0, fmt.Errorf("line %d: the header has no %q column; it needs %s, and may have regime, itl_ms and ppl",
				at+1, name, strings.Join(requiredColumns, ", "))
		}
	}
	for i, name := range s.columns {
		if name != "" && slices.Index(s.columns, name) < i {
			return s, 0, fmt.Errorf("line %d: two columns mean %q; keep one", at+1, name)
		}
	}
	return s, at, nil
}

func readSheet(text []byte) (sheet, error) {
	lines := bytes.SplitAfterN(text, []byte("\n"), maxTitleLines+1)
	s, at, err := findHeader(lines)
	if err != nil {
		return s, err
	}
	// Blank lines stand in for the title, so that the reader's line numbers are the file's.
	reader := newReader(append(bytes.Repeat([]byte("\n"), at+1), bytes.Join(lines[at+1:], nil)...), s.separator)
	for {
		cells, err := reader.Read()
		if fault, ok := errors.AsType[*csv.ParseError](err); ok {
			return s, fmt.Errorf("line %d: %w", fault.StartLine, fault.Err)
		} else if err != nil {
			return s, nil // the end
		}
		line, _ := reader.FieldPos(0)
		filled := slices.DeleteFunc(slices.Clone(cells), func(cell string) bool { return strings.TrimSpace(cell) == "" })
		switch {
		case len(filled) == 0, isRemark(filled), len(filled) > 1 && columnOf(filled[0]) != "" && columnOf(filled[1]) != "":
			continue // a blank row, a remark, or the header again
		case len(cells) < s.width, strings.TrimSpace(strings.Join(cells[min(len(cells), s.width):], "")) != "":
			return s, fmt.Errorf("line %d: %d cells under a header of %d; complete the row, and quote any cell that holds a %q",
				line, len(cells), s.width, s.separator)
		}
		r := record{line, map[string]string{}}
		for i, name := range s.columns[:s.width] {
			r.cells[name] = strings.TrimSpace(cells[i])
		}
		s.records = append(s.records, r)
	}
}

func isRemark(filled []string) bool {
	first := strings.TrimSpace(filled[0])
	return strings.HasPrefix(first, "# ") || len(filled) == 1 && strings.ContainsAny(first, "# `")
}

func parseCSV(text []byte) ([]Depth, error) {
	s, err := readSheet(text)
	if err != nil {
		return nil, err
	}
	if len(s.records) == 0 {
		return nil, errors.New("there are no rows under the header")
	}
	type place struct {
		depth int
		Config
	}
	type original struct {
		line int
		row  Row
	}
	seen := map[place]original{}
	var depths []Depth
	mark := s.decimalMark()
	for _, rec := range s.records {
		row, depth, err := rec.row(mark)
		if err != nil {
			return nil, fmt.Errorf("line %d: %w", rec.line, err)
		}
		if first, again := seen[place{depth, row.Config}]; again && reflect.DeepEqual(first.row, row) {
			continue
		} else if again {
			return nil, fmt.Errorf("line %d: %q is also on line %d, with other figures; keep one, or give each its own regime", rec.line, row.Config, first.line)
		}
		seen[place{depth, row.Config}] = original{rec.line, row}
		at := slices.IndexFunc(depths, func(d Depth) bool { return d.Tokens == depth })
		if at < 0 {
			at, depths = len(depths), append(depths, Depth{Tokens: depth})
		}
		depths[at].Rows = append(depths[at].Rows, row)
	}
	for _, d := range depths {
		flagShortReplies(d.Rows)
	}
	return depths, nil
}

func (rec record) row(mark rune) (r Row, depth int, err error) {
	r.Config = Config{Quant: label(rec.cells["quant"]), KV: label(rec.cells["kv"]), Regime: cmp.Or(label(rec.cells["regime"]), "default")}
	for _, name := range []string{"quant", "ctx", "kv"} {
		if rec.cells[name] == "" {
			return r, 0, fmt.Errorf("%s is empty; fill it in, or delete the row if it is no configuration", name)
		}
	}
	counts := map[string]*int{"ctx": &r.Ctx, "depth": &depth, "trials": &r.Trials}
	figures := r.figures()
	for _, name := range slices.Sorted(maps.Keys(rec.cells)) {
		cell, present := rec.cells[name], !isMissing(rec.cells[name])
		switch {
		case counts[name] != nil && (present || name != "trials"):
			*counts[name], err = parseCount(cell)
		case figures[name] != nil && present:
			*figures[name], err = parseFigure(cell, mark)
		}
		if err != nil {
			return r, 0, fmt.Errorf("%s: %w", name, err)
		}
	}
	if r.PPL > 0 && r.PPL < 1 {
		return r, 0, fmt.Errorf("ppl: %v is no perplexity, which is at least 1", r.PPL)
	}
	if r.TPS == 0 || r.TTFT == 0 {
		r.Error = cmp.Or(label(rec.cells["error"]), "no TPS or no TTFT was recorded")
	}
	return r, depth, nil
}

// label undoes the apostrophe that keeps a spreadsheet from running a cell.
func label(cell string) string {
	if len(cell) > 1 && cell[0] == '\'' && strings.ContainsRune("=+-@", rune(cell[1])) {
		return cell[1:]
	}
	return cell
}

// flagShortReplies finds a reply's length N from TPS × ITL = N ÷ (N − 1), and
// warns of one that is both very short and far shorter than the others.
func flagShortReplies(rows []Row) {
	const shortTokens = 11
	excess := func(r Row) float64 { return r.TPS*r.ITL/1000 - 1 }
	var all []float64
	for _, r := range rows {
		if r.scored() && r.ITL > 0 {
			all = append(all, excess(r))
		}
	}
	usual := 0.0
	if len(all) > 2 {
		usual = bench.Summarize(all).P50
	}
	for i, r := range rows {
		if e := excess(r); r.scored() && e >= 1.0/(shortTokens-1) && e > 2*usual {
			rows[i].Warnings = append(r.Warnings, fmt.Sprintf(
				"its reply ended early, after about %.0f tokens by TPS × ITL: its figures are suspect, though scored as recorded", max(2, math.Round(1+1/e))))
		}
	}
}
