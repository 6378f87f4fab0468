package report

import (
	"fmt"
	"strconv"
)

// cell is a label or a figure. An empty figure was not measured.
type cell struct {
	Text   string
	Figure bool
}

// all is the number of decimals that keeps a figure as it is.
const all = -1

func label(text string) cell { return cell{Text: text} }

func count[N int | int64](n N) cell { return cell{fmt.Sprint(n), true} }

func number(value float64, decimals int) cell {
	return cell{strconv.FormatFloat(value, 'f', decimals, 64), true}
}

// figure is a number for which 0 means not measured.
func figure(value float64, decimals int) cell { return number(value, decimals).when(value != 0) }

// optional is a number times a factor, if there is one.
func optional(value *float64, factor float64, decimals int) cell {
	if value == nil {
		return cell{Figure: true}
	}
	return number(*value*factor, decimals)
}

func (c cell) when(measured bool) cell {
	if !measured {
		c.Text = ""
	}
	return c
}

// Shown is the cell for a person.
func (c cell) Shown() string {
	if c.Figure && c.Text == "" {
		return "-"
	}
	return c.Text
}

// RightAligned reports whether a column holds figures.
func (t table) RightAligned(column int) bool { return len(t.Rows) > 0 && t.Rows[0][column].Figure }
