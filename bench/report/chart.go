package report

import (
	"bytes"
	"errors"
	"fmt"
	"image/color"
	"io"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/dustin/go-humanize"
	"gonum.org/v1/plot"
	"gonum.org/v1/plot/font"
	"gonum.org/v1/plot/plotter"
	"gonum.org/v1/plot/text"
	"gonum.org/v1/plot/vg"
	"gonum.org/v1/plot/vg/draw"
	"gonum.org/v1/plot/vg/vgimg"
	"gonum.org/v1/plot/vg/vgsvg"

	"rekindle/bench"
)

const (
	chartWidth, chartHeight = 680, 340 // points
	legendWidth             = 175
	maxLegendEntries        = 16
)

// The Okabe–Ito colours, which stay apart for colour-blind readers. Shapes differ too.
var (
	colours = []color.RGBA{{213, 94, 0, 255}, {0, 114, 178, 255}, {230, 159, 0, 255}, {0, 158, 115, 255}, {204, 121, 167, 255}, {86, 180, 233, 255}, {60, 60, 60, 255}}
	shapes  = []draw.GlyphDrawer{draw.CircleGlyph{}, draw.SquareGlyph{}, draw.PyramidGlyph{}, draw.CrossGlyph{}, draw.RingGlyph{}, draw.BoxGlyph{}}
)

type chart struct {
	x, y   axis
	series []series
}

type axis struct {
	title    string
	log      bool
	fromZero bool
	// name, if set, puts a tick at each value that has a point.
	name func(float64) string
}

type series struct {
	name           string
	points         plotter.XYs
	colour, shape  int
	joined, dashed bool
}

func (a axis) holds(v float64) bool { return v < 1e18 && (v > 1e-9 || v >= 0 && !a.log) }

// add keeps the points that the axes can show.
func (c *chart) add(s series) {
	s.points = slices.DeleteFunc(s.points, func(p plotter.XY) bool { return !c.x.holds(p.X) || !c.y.holds(p.Y) })
	if len(s.points) > 0 {
		c.series = append(c.series, s)
	}
}

func (c *chart) hasPoints() bool { return c != nil && len(c.series) > 0 }

func sans(size font.Length) font.Font {
	return font.Font{Typeface: "Liberation", Variant: "Sans", Size: size}
}

func (c *chart) draw(canvas draw.Canvas, caption string) {
	canvas.SetColor(color.White)
	canvas.Fill(canvas.Path())
	p, legend := plot.New(), plot.NewLegend()
	grid := plotter.NewGrid()
	grid.Vertical.Color, grid.Horizontal.Color = color.Gray{Y: 228}, color.Gray{Y: 228}
	p.Add(grid)
	var xs, ys []float64
	for i, s := range c.series {
		colour := colours[s.colour%len(colours)]
		dots := &plotter.Scatter{XYs: s.points, GlyphStyle: draw.GlyphStyle{Color: colour, Radius: 4, Shape: shapes[s.shape%len(shapes)]}}
		thumbnails := []plot.Thumbnailer{dots}
		if s.joined {
			line := &plotter.Line{XYs: s.points, LineStyle: draw.LineStyle{Color: colour, Width: 1.5}}
			if s.dashed {
				line.Dashes = []vg.Length{5, 3}
			}
			p.Add(line)
			thumbnails = append(thumbnails, line)
		}
		if p.Add(dots); i < maxLegendEntries {
			legend.Add(fmt.Sprintf("%.28s", bench.OneLine(s.name)), thumbnails...)
		}
		for _, point := range s.points {
			xs, ys = append(xs, point.X), append(ys, point.Y)
		}
	}
	c.x.apply(&p.X, xs)
	c.y.apply(&p.Y, ys)

	small := text.Style{Color: color.Gray{Y: 90}, Font: sans(8.5), Handler: p.TextHandler}
	caption = wrap(caption, small, 0.85*chartWidth) // a viewer may have only a wider font
	canvas.FillText(small, vg.Point{X: 8, Y: 6}, caption)
	bottom := 14 + small.Height(caption)
	// On a log axis, the library makes room for the title in the wrong place.
	title := p.Y.Label.TextStyle
	title.Rotation, title.YAlign, p.Y.Label.Text = math.Pi/2, draw.YTop, ""
	canvas.FillText(title, vg.Point{X: 6, Y: (chartHeight + bottom + 30) / 2}, c.y.title)
	p.Draw(draw.Crop(canvas, 30, -legendWidth-10, bottom, -12))
	legend.Top, legend.Left, legend.Padding, legend.TextStyle.Font = true, true, 5, sans(11)
	legend.Draw(draw.Crop(canvas, chartWidth-legendWidth, 0, bottom, -12))
}

func wrap(caption string, style text.Style, width vg.Length) string {
	lines := []string{""}
	for word := range strings.FieldsSeq(caption) {
		if style.Width(lines[len(lines)-1]+word) > width {
			lines = append(lines, "")
		}
		lines[len(lines)-1] += word + " "
	}
	return strings.Join(lines[:min(len(lines), 4)], "\n")
}

func (a axis) apply(to *plot.Axis, values []float64) {
	to.Label.Text, to.Label.Padding, to.Label.TextStyle.Font, to.Tick.Label.Font = a.title, 10, sans(12), sans(10)
	low, high := slices.Min(values), slices.Max(values)
	if a.log {
		to.Scale, to.Min, to.Max, to.Tick.Marker = plot.LogScale{}, low/1.25, high*1.25, plot.TickerFunc(logTicks)
	} else {
		margin := max((high-low)*0.08, high*0.002, 1e-3)
		to.Min, to.Max, to.Tick.Marker = max(0, low-margin), high+margin, plot.TickerFunc(evenTicks)
	}
	if a.fromZero {
		to.Min = 0
	}
	if a.name != nil {
		var ticks plot.ConstantTicks
		for _, v := range slices.Compact(slices.Sorted(slices.Values(values))) {
			ticks = append(ticks, plot.Tick{Value: v, Label: a.name(v)})
		}
		to.Tick.Marker = ticks
	}
}

// evenTicks labels four to ten round values.
func evenTicks(low, high float64) (ticks []plot.Tick) {
	power := math.Floor(math.Log10((high - low) / 10))
	for _, factor := range []float64{1, 2, 5, 10} {
		step := factor * math.Pow(10, power)
		if (high-low)/step > 10 {
			continue
		}
		for n := math.Ceil(low / step); n*step <= high && len(ticks) <= 10; n++ {
			ticks = append(ticks, plot.Tick{Value: n * step, Label: strconv.FormatFloat(n*step, 'g', 10, 64)})
		}
		break
	}
	return ticks
}

// logTicks labels 1, 2 and 5 of each decade, or only the decades where there are many.
func logTicks(low, high float64) (ticks []plot.Tick) {
	for power := math.Floor(math.Log10(low)); power <= math.Log10(high); power++ {
		for _, step := range []float64{1, 2, 5} {
			if v := step * math.Pow10(int(power)); v >= low && v <= high && (step == 1 || high/low < 1e4) {
				ticks = append(ticks, plot.Tick{Value: v, Label: humanize.Commaf(v)})
			}
		}
	}
	if len(ticks) < 2 {
		return evenTicks(low, high)
	}
	return ticks
}

func (c *chart) svg(caption string) []byte {
	canvas := vgsvg.New(chartWidth, chartHeight)
	c.draw(draw.New(canvas), caption)
	var image bytes.Buffer
	_, _ = canvas.WriteTo(&image) // a buffer never fails
	// Arial and Helvetica have the same widths, and one of the three is on every machine.
	return bytes.ReplaceAll(image.Bytes(), []byte("font-family:Liberation Sans"), []byte("font-family:Liberation Sans,Arial,Helvetica,sans-serif"))
}

var errNoPlot = errors.New("this report has nothing to plot")

func writeSVG(w io.Writer, r Report) error {
	p := r.page()
	if !p.plot.hasPoints() {
		return errNoPlot
	}
	_, err := w.Write(p.plot.svg(bench.OneLine(p.method.String())))
	return err
}

func writePNG(w io.Writer, r Report) error {
	p := r.page()
	if !p.plot.hasPoints() {
		return errNoPlot
	}
	canvas := vgimg.NewWith(vgimg.UseWH(chartWidth, chartHeight), vgimg.UseDPI(144))
	p.plot.draw(draw.New(canvas), bench.OneLine(p.method.String()))
	_, err := vgimg.PngCanvas{Canvas: canvas}.WriteTo(w)
	return err
}
