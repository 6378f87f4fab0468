package report

import (
	"encoding/csv"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strings"

	"github.com/rivo/uniseg"

	"rekindle/bench"
)

// lines gives the header and the rows, escaped.
func (t table) lines(escape func(string) string) [][]string {
	lines := [][]string{nil}
	for _, name := range t.Header {
		lines[0] = append(lines[0], escape(name))
	}
	for _, row := range t.Rows {
		var line []string
		for _, c := range row {
			line = append(line, escape(c.Shown()))
		}
		lines = append(lines, line)
	}
	return lines
}

func writeText(w io.Writer, reports []Report) error {
	var out strings.Builder
	for i, r := range reports {
		if i > 0 {
			out.WriteString("\n")
		}
		p := r.page()
		for _, t := range p.tables {
			t.writeText(&out)
		}
		for _, f := range p.method.facts() {
			fmt.Fprintf(&out, "%-9s %s\n", f.Name+":", bench.OneLine(f.Value))
		}
	}
	_, err := io.WriteString(w, out.String())
	return err
}

func (t table) writeText(out *strings.Builder) {
	if t.Title != "" {
		fmt.Fprintln(out, bench.OneLine(t.Title))
	}
	lines := t.lines(bench.OneLine)
	widths := make([]int, len(t.Header))
	for _, line := range lines {
		for i, text := range line {
			widths[i] = max(widths[i], uniseg.StringWidth(text))
		}
	}
	for _, line := range lines {
		for i, text := range line {
			padding := strings.Repeat(" ", widths[i]-uniseg.StringWidth(text))
			if line[i] = text + padding; t.RightAligned(i) {
				line[i] = padding + text
			}
		}
		fmt.Fprintln(out, strings.TrimRight(strings.Join(line, "  "), " "))
	}
	out.WriteString("\n")
	for _, note := range t.Notes {
		fmt.Fprintln(out, bench.OneLine(note))
	}
	if len(t.Notes) > 0 {
		out.WriteString("\n")
	}
}

// An underscore within a word, as in Q4_0, is no markup.
var markup = regexp.MustCompile("[\\\\|*`\\[\\]<>&~$]|\\b_+|_+\\b")

func markdownText(text string) string {
	return markup.ReplaceAllStringFunc(bench.OneLine(text), func(marks string) string { return strings.Repeat(`\`+marks[:1], len(marks)) })
}

func writeMarkdown(w io.Writer, reports []Report) error {
	var out strings.Builder
	for _, r := range reports {
		p := r.page()
		fmt.Fprintf(&out, "## %s\n\n", p.title)
		for _, t := range p.tables {
			if t.Title != "" {
				fmt.Fprintf(&out, "### %s\n\n", markdownText(t.Title))
			}
			rule := slices.Repeat([]string{"---"}, len(t.Header))
			for i := range rule {
				if t.RightAligned(i) {
					rule[i] = "--:"
				}
			}
			for _, line := range slices.Insert(t.lines(markdownText), 1, rule) {
				fmt.Fprintf(&out, "| %s |\n", strings.Join(line, " | "))
			}
			out.WriteString("\n")
			for _, note := range t.Notes {
				fmt.Fprintf(&out, "%s\n\n", markdownText(note))
			}
		}
		fmt.Fprintf(&out, "Method: %s.\n\n", markdownText(p.method.String()))
	}
	_, err := io.WriteString(w, strings.TrimSuffix(out.String(), "\n"))
	return err
}

// writeCSV repeats the method in the last columns, so that the file stays one plain table.
func writeCSV(w io.Writer, r Report) error {
	p := r.page()
	lines := [][]string{slices.Clone(p.data.Header)}
	var method []cell
	for _, f := range p.method.facts() {
		if !slices.Contains(p.data.Header, f.Name) {
			lines[0], method = append(lines[0], f.Name), append(method, label(f.Value))
		}
	}
	for _, row := range p.data.Rows {
		var line []string
		for _, c := range slices.Concat(row, method) {
			text := strings.TrimSpace(bench.OneLine(c.Text))
			if !c.Figure && strings.IndexAny(text, "=+-@") == 0 { // a spreadsheet would run it
				text = "'" + text
			}
			line = append(line, text)
		}
		lines = append(lines, line)
	}
	return csv.NewWriter(w).WriteAll(lines)
}
