package bench

import (
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"sync"
	"time"
	"unicode"

	"github.com/schollz/progressbar/v3"
	"golang.org/x/term"
)

// logInterval keeps a log of quick steps short.
const logInterval = 2 * time.Second

// Progress shows how far a run is, and the time left: as a bar on a terminal, and otherwise in lines.
type Progress struct {
	to io.Writer

	mu                 sync.Mutex
	bar                *progressbar.ProgressBar
	countdown          *time.Timer
	first, done, total int
	step               string
	began, due, logged time.Time
}

// NewProgress draws nothing until the first step.
func NewProgress(to io.Writer) *Progress { return &Progress{to: to} }

// Show is for steps of like length. It takes a total of 0 as unknown. A count that goes back, or a new total, starts a new run.
func (p *Progress) Show(done, total int, step string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.advance(done, total, step)
	var left time.Duration
	if done > p.first {
		left = time.Since(p.began) / time.Duration(done-p.first) * time.Duration(total-done)
	}
	if p.due = time.Now().Add(left); p.bar != nil || time.Since(p.logged) >= logInterval {
		p.draw()
	}
}

// ShowLeft is for a few unlike steps, whose caller knows better how long they take.
func (p *Progress) ShowLeft(done, total int, step string, left time.Duration) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.advance(done, total, step)
	p.due = time.Now().Add(left)
	p.draw()
}

func (p *Progress) advance(done, total int, step string) {
	if p.began.IsZero() || done < p.done || total != p.total {
		p.clear()
		p.began, p.first = time.Now(), done
		if file, ok := p.to.(*os.File); ok && term.IsTerminal(int(file.Fd())) && total > 0 {
			p.bar = progressbar.NewOptions(total, progressbar.OptionSetWriter(file), progressbar.OptionSetWidth(20),
				progressbar.OptionSetPredictTime(false), progressbar.OptionSetElapsedTime(false), progressbar.OptionShowCount(),
				progressbar.OptionShowDescriptionAtLineEnd(), progressbar.OptionClearOnFinish(), progressbar.OptionThrottle(20*time.Millisecond))
			p.countdown = time.AfterFunc(time.Second, p.redraw)
		}
	}
	p.done, p.total, p.step = done, total, OneLine(step)
}

func (p *Progress) draw() {
	text := p.step
	if left := time.Until(p.due); left > 0 {
		text += fmt.Sprintf(" (about %s left)", left.Round(time.Second))
	}
	if p.bar != nil {
		p.bar.Describe(text)
		_ = p.bar.Set(p.done) // a bar that cannot be drawn stops nothing
		p.countdown.Reset(time.Second)
		return
	}
	total := "-"
	if p.total > 0 {
		total = strconv.Itoa(p.total)
	}
	p.logged = time.Now()
	fmt.Fprintf(p.to, "%d/%s %s\n", p.done, total, text)
}

func (p *Progress) redraw() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.bar != nil {
		p.draw()
	}
}

// Clear takes the bar off the terminal.
func (p *Progress) Clear() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.clear()
}

func (p *Progress) clear() {
	if p.bar != nil {
		p.countdown.Stop()
		_ = p.bar.Finish() // as in draw
		p.bar = nil
	}
}

// OneLine keeps a label from moving a terminal's cursor or breaking a row.
func OneLine(text string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsControl(r) || unicode.Is(unicode.Bidi_Control, r) {
			return ' '
		}
		return r
	}, text)
}
