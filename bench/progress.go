package bench

import (
	"fmt"
	"io"
	"os"
	"sync"
	"time"

	"github.com/schollz/progressbar/v3"
	"golang.org/x/term"
)

func (s step) String() string {
	if s.isLaunch() {
		return "starting the engine"
	}
	return fmt.Sprintf("%s %s, persistence %s", ContextLabel(s.context), s.state, OnOff(s.persist))
}

// cost sorts a step into a kind, and sizes it against others of that kind.
func (s step) cost() (kind string, size float64) {
	// About where attention, which grows with the square of the prompt, overtakes the rest.
	const crossover = 2048
	tokens := float64(s.context)
	switch {
	case s.isLaunch():
		return "launch", 1
	case s.prefills():
		return "prefill", tokens * (1 + tokens/crossover)
	}
	return "hit", 1 + tokens/crossover
}

// progress draws a bar with the time left. Steps differ a thousandfold in
// length, so it estimates each from the latest of its kind.
type progress struct {
	total   int
	rates   map[string]float64 // nanoseconds for a size of 1, by kind
	done    chan struct{}
	ticking sync.WaitGroup

	mu       sync.Mutex
	bar      *progressbar.ProgressBar
	label    string
	began    time.Time
	own, due time.Duration // estimates for this step and the later ones; 0 is not known yet
}

func startProgress(to io.Writer, total int) *progress {
	p := &progress{total: total, rates: map[string]float64{}, done: make(chan struct{})}
	p.bar = progressbar.NewOptions(total, progressbar.OptionSetWriter(to), progressbar.OptionSetWidth(20),
		progressbar.OptionSetPredictTime(false), progressbar.OptionSetElapsedTime(false),
		progressbar.OptionShowDescriptionAtLineEnd(), progressbar.OptionClearOnFinish())
	if file, ok := to.(*os.File); ok && term.IsTerminal(int(file.Fd())) {
		p.ticking.Go(p.countDown)
	}
	return p
}

func (p *progress) countDown() {
	ticker := time.NewTicker(time.Second)
	defer ticker.Stop()
	for {
		select {
		case <-p.done:
			return
		case <-ticker.C:
			p.mu.Lock()
			p.draw()
			p.mu.Unlock()
		}
	}
}

// begin announces the first of the steps that are left.
func (p *progress) begin(left []step) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.label, p.began, p.own, p.due = left[0].String(), time.Now(), p.estimate(left[:1]), p.estimate(left[1:])
	_ = p.bar.Set(p.total - len(left)) // a bar that cannot be drawn stops nothing
	p.draw()
}

func (p *progress) estimate(steps []step) (total time.Duration) {
	if p.rates["prefill"] == 0 {
		return 0
	}
	for _, s := range steps {
		kind, size := s.cost()
		total += time.Duration(p.rates[kind] * size)
	}
	return total
}

// learn notes how long the step that just ended took.
func (p *progress) learn(s step) {
	kind, size := s.cost()
	p.rates[kind] = float64(time.Since(p.began)) / size
}

func (p *progress) draw() {
	text := p.label
	if left := (p.due + max(0, p.own-time.Since(p.began))).Round(time.Second); left > 0 {
		text += fmt.Sprintf(" (about %s left)", left)
	}
	p.bar.Describe(text)
}

func (p *progress) stop() {
	close(p.done)
	p.ticking.Wait()
	_ = p.bar.Finish()
}
