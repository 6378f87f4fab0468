package table

import (
	"fmt"
	"html"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// Bars is one group of a chart: some contenders and their trials in seconds, with rekindle first.
type Bars struct {
	Title   string
	Names   []string
	Seconds [][]float64
}

// Chart draws the medians as an SVG picture, two groups to a row. Each group has its own scale, from zero.
func Chart(title string, groups []Bars) string {
	const column, nameWidth, longestBar, line = 420, 130, 220, 24
	var body strings.Builder
	text := func(x, y int, style, content string) {
		fmt.Fprintf(&body, "<text x=\"%d\" y=\"%d\" %s>%s</text>\n", x, y, style, html.EscapeString(content))
	}
	text(16, 28, `font-size="16" font-weight="bold"`, title)
	top := 60
	for pair := range slices.Chunk(groups, 2) {
		lines := 0
		for i, group := range pair {
			left, longest := 16+i*column, 0.0
			for _, trials := range group.Seconds {
				longest = max(longest, median(trials))
			}
			text(left, top, `font-weight="bold"`, group.Title)
			for j, name := range group.Names {
				y, seconds, colour := top+(j+1)*line, median(group.Seconds[j]), "#9aa4b2"
				if j == 0 {
					colour = "#d9480f"
				}
				width := int(longestBar * seconds / longest)
				text(left+nameWidth-8, y, `text-anchor="end"`, name)
				fmt.Fprintf(&body, "<rect x=\"%d\" y=\"%d\" width=\"%d\" height=\"16\" fill=\"%s\"/>\n", left+nameWidth, y-13, width, colour)
				text(left+nameWidth+width+6, y, "", number(seconds)+" s")
			}
			lines = max(lines, len(group.Names))
		}
		top += (lines+1)*line + 12
	}
	// The background is white so that the text can be read on a dark page too.
	return fmt.Sprintf(`<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" font-family="sans-serif" font-size="14" fill="#1f2933">
<rect width="100%%" height="100%%" fill="#fff"/>
%s</svg>
`, 2*column+16, top-16, body.String())
}

// Draw saves a chart beside the table's file, if there is one.
func Draw(tb testing.TB, title string, groups []Bars) {
	tb.Helper()
	if path := os.Getenv(fileVariable); path != "" {
		if err := os.WriteFile(strings.TrimSuffix(path, filepath.Ext(path))+".svg", []byte(Chart(title, groups)), 0o600); err != nil {
			tb.Fatal(err)
		}
	}
}
