package report

import (
	"bytes"
	_ "embed"
	"html/template"
	"io"
)

//go:embed page.html
var pageSource string

func writeHTML(w io.Writer, reports []Report) error {
	type section struct {
		Title  string
		Plot   template.HTML
		Tables []table
		Method []fact
	}
	var sections []section
	for _, r := range reports {
		p := r.page()
		s := section{Title: p.title, Tables: p.tables, Method: p.method.facts()}
		if p.plot.hasPoints() {
			image := p.plot.svg("")
			s.Plot = template.HTML(image[bytes.Index(image, []byte("<svg")):]) // the SVG writer escapes its text
		}
		sections = append(sections, s)
	}
	page, err := template.New("").Parse(pageSource)
	if err != nil {
		return err
	}
	return page.Execute(w, sections)
}
