package report

import (
	"fmt"
	"io"
	"os"
	"time"

	"github.com/schollz/progressbar/v3"
	"golang.org/x/term"
)

// logInterval keeps a log of quick steps short.
const logInterval = 2 * time.Second

// Progress shows how far a run of like steps is, and the time left: as a bar on a terminal, and otherwise in lines.
type Progress struct {
	to                 io.Writer
	bar                *progressbar.ProgressBar
	first, done, total int
	began, logged      time.Time
}

// NewProgress draws nothing until the first step.
func NewProgress(to io.Writer) *Progress { return &Progress{to: to} }

// Show takes a total of 0 as unknown. A count that goes back, or a new total, starts a new run.
func (p *Progress) Show(done, total int, step string) {
	if p.began.IsZero() || done < p.done || total != p.total {
		p.Clear()
		p.began, p.first = time.Now(), done
		if file, ok := p.to.(*os.File); ok && term.IsTerminal(int(file.Fd())) && total > 0 {
			p.bar = progressbar.NewOptions(total, progressbar.OptionSetWriter(file), progressbar.OptionSetWidth(20),
				progressbar.OptionSetPredictTime(false), progressbar.OptionSetElapsedTime(false), progressbar.OptionShowCount(),
				progressbar.OptionShowDescriptionAtLineEnd(), progressbar.OptionClearOnFinish(), progressbar.OptionThrottle(20*time.Millisecond))
		}
	}
	p.done, p.total, step = done, total, oneLine(step)
	if done > p.first && total > done {
		left := time.Since(p.began) / time.Duration(done-p.first) * time.Duration(total-done)
		step += fmt.Sprintf(" (about %s left)", left.Round(time.Second))
	}
	switch {
	case p.bar != nil:
		p.bar.Describe(step)
		_ = p.bar.Set(done) // a bar that cannot be drawn stops nothing
	case time.Since(p.logged) >= logInterval:
		p.logged = time.Now()
		fmt.Fprintf(p.to, "%d/%s %s\n", done, count(total).when(total > 0).Shown(), step)
	}
}

// Clear takes the bar off the terminal.
func (p *Progress) Clear() {
	if p.bar != nil {
		_ = p.bar.Finish() // as in Show
		p.bar = nil
	}
}
