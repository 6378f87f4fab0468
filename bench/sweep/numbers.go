package sweep

import (
	"fmt"
	"math"
	"regexp"
	"strconv"
	"strings"
)

const (
	maxCount = 1 << 24
	// A figure outside this range is a slip, and could overflow a ratio.
	minFigure, maxFigure = 1e-9, 1e15
)

var (
	// unclear is 1,194 or 1.194: a thousand and more in one country, and just over one in another.
	unclear    = regexp.MustCompile(`^[1-9]\d{0,2}[.,]\d{3}$`)
	grouped    = regexp.MustCompile(`^[1-9]\d{0,2}(,\d{3})+(\.\d*)?$`)
	plain      = regexp.MustCompile(`^(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$`)
	spacing    = strings.NewReplacer(" ", "", "\u00a0", "", "\u202f", "", "'", "", "’", "", "_", "")
	swapMarks  = strings.NewReplacer(",", ".", ".", ",")
	zeroAtTail = regexp.MustCompile(`[.,]0{1,2}$`)
)

func isMissing(cell string) bool {
	switch strings.ToLower(cell) {
	case "", "-", "--", "–", "—", "?", "n/a", "n.a.", "#n/a", "na", "nan", "null", "none", `\n`:
		return true
	}
	return false
}

func digitsOf(cell string) string { return strings.TrimPrefix(spacing.Replace(cell), "+") }

// markOf is the decimal mark that a number proves, or 0.
func markOf(digits string) rune {
	at := strings.LastIndexAny(digits, ".,")
	switch {
	case at < 0 || unclear.MatchString(digits):
		return 0
	case strings.Count(digits, digits[at:at+1]) > 1: // it groups thousands
		return rune(swapMarks.Replace(digits[at : at+1])[0])
	}
	return rune(digits[at])
}

// decimalMark is the mark that the sheet's figures agree on, or 0.
func (s sheet) decimalMark() rune {
	proven := map[rune]bool{}
	for name := range new(Row).figures() {
		for _, rec := range s.records {
			if !isMissing(rec.cells[name]) {
				proven[markOf(digitsOf(rec.cells[name]))] = true
			}
		}
	}
	switch {
	case proven[','] && !proven['.']:
		return ','
	case !proven[','] && (proven['.'] || s.separator == ','):
		return '.'
	}
	return 0
}

// parseFigure reads a number. The sheet's decimal mark settles one that is unclear by itself.
func parseFigure(cell string, sheetMark rune) (float64, error) {
	digits := digitsOf(cell)
	mark := markOf(digits)
	if unclear.MatchString(digits) {
		if mark = sheetMark; mark == 0 {
			return 0, fmt.Errorf("%q is ambiguous: its mark could be a decimal one or one for thousands; use one decimal mark throughout, and none for thousands", cell)
		}
	}
	if mark == ',' {
		digits = swapMarks.Replace(digits)
	}
	if grouped.MatchString(digits) {
		digits = strings.ReplaceAll(digits, ",", "")
	}
	n, err := strconv.ParseFloat(digits, 64)
	if err != nil || !plain.MatchString(digits) || n > maxFigure || n > 0 && n < minFigure {
		return 0, fmt.Errorf("%.40q is not a positive number; write it without a unit, or n/a if it is not known", cell)
	}
	return n, nil
}

// parseCount reads a whole number, such as 16384, 16,384 or 16k. A k is 1024.
func parseCount(cell string) (int, error) {
	digits, thousands := strings.CutSuffix(strings.ToLower(digitsOf(cell)), "k")
	unit := 1024.0
	if !thousands {
		digits, unit = zeroAtTail.ReplaceAllString(digits, ""), 1
	}
	if unclear.MatchString(digits) && !thousands {
		digits = strings.NewReplacer(".", "", ",", "").Replace(digits)
	}
	n, err := parseFigure(digits, 0)
	if n *= unit; err != nil || n != math.Trunc(n) || n < 1 || n > maxCount {
		return 0, fmt.Errorf("%.40q is not a whole number from 1 to %d, such as 8192 or 8k", cell, maxCount)
	}
	return int(n), nil
}
