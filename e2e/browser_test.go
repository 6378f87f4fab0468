//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/chromedp/cdproto/emulation"
	"github.com/chromedp/cdproto/input"
	"github.com/chromedp/chromedp"

	"rekindle/bench/rig/rigtest"
)

const desktopWidth, phoneWidth = 1280, 360

// browser is one tab of a headless Chromium. A script error, or anything that the page's policy blocks, fails the test.
type browser struct {
	t   *testing.T
	ctx context.Context
}

func openBrowser(t *testing.T) browser {
	allocator, stop := chromedp.NewExecAllocator(context.Background(), rigtest.Chromium(t)...)
	ctx, closeTab := chromedp.NewContext(allocator)
	messages, done := chromedp.Console(ctx), make(chan struct{})
	go func() {
		defer close(done)
		for m, err := range messages {
			if err != nil {
				return
			}
			// The test makes /stats refuse, and kills the proxy.
			if m.Type != "debug" && !strings.Contains(m.URL, "/stats") {
				t.Errorf("the browser's console: %s", m)
			}
		}
	}()
	t.Cleanup(func() {
		closeTab()
		stop()
		<-done
	})
	return browser{t, ctx}
}

func (b browser) do(steps ...chromedp.Action[chromedp.Void]) {
	b.t.Helper()
	ctx, cancel := context.WithTimeout(b.ctx, time.Minute)
	defer cancel()
	must(b.t, chromedp.Do(ctx, steps...))
}

func (b browser) eval(script string) string {
	b.t.Helper()
	result, err := chromedp.Run(b.ctx, chromedp.Evaluate[string]("String("+script+")"))
	must(b.t, err)
	return result
}

// await waits until a script's value contains want.
func (b browser) await(script, want string) {
	b.t.Helper()
	for deadline := time.Now().Add(30 * time.Second); !strings.Contains(b.eval(script), want); time.Sleep(100 * time.Millisecond) {
		if time.Now().After(deadline) {
			b.t.Fatalf("%s is %q, want %q in it", script, b.eval(script), want)
		}
	}
}

// sees waits until an element is visible and has each text.
func (b browser) sees(selector string, texts ...string) {
	b.t.Helper()
	for _, text := range texts {
		b.await(fmt.Sprintf("[...document.querySelectorAll(%q)].filter(e => e.checkVisibility()).map(e => e.innerText)", selector), text)
	}
}

// look gives the tab a size and a colour scheme, and checks that nothing sticks out sideways, that all text can
// be read, and on a phone that all controls can be hit. If REKINDLE_SCREENSHOTS names a folder, it leaves a picture there.
func (b browser) look(name string, width int64, scheme string) {
	b.t.Helper()
	b.do(chromedp.EmulateViewport(width, 700, chromedp.EmulateScale(1.5)))
	_, err := chromedp.Call(b.ctx, emulation.SetEmulatedMedia, emulation.SetEmulatedMediaParams{
		Features: []*emulation.MediaFeature{{Name: "prefers-color-scheme", Value: scheme}},
	})
	must(b.t, err)
	b.await(fmt.Sprintf("document.documentElement.scrollWidth === %d", width), "true")
	if faint := b.eval(faintText); faint != "" {
		b.t.Errorf("%s: too little contrast in %s", name, faint)
	}
	if small := b.eval(smallControls); small != "" && width == phoneWidth {
		b.t.Errorf("%s: too small to hit: %s", name, small)
	}
	if dir := os.Getenv("REKINDLE_SCREENSHOTS"); dir != "" {
		b.do(chromedp.Evaluate[chromedp.Void]("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))", chromedp.EvalAwaitPromise))
		picture, err := chromedp.Run(b.ctx, chromedp.FullScreenshot(100))
		must(b.t, err)
		must(b.t, os.MkdirAll(dir, 0o755))
		must(b.t, os.WriteFile(filepath.Join(dir, name+".png"), picture, 0o644))
	}
}

// lacks waits until nothing visible under a selector has the text.
func (b browser) lacks(selector, text string) {
	b.t.Helper()
	b.await(fmt.Sprintf("[...document.querySelectorAll(%q)].some(e => e.checkVisibility() && e.innerText.includes(%q))", selector, text), "false")
}

// click is for what the page draws anew at every poll, which a pointer might miss.
func (b browser) click(selector string) {
	b.t.Helper()
	b.await(fmt.Sprintf("document.querySelector(%q)?.click() === undefined && document.querySelector(%[1]q) !== null", selector), "true")
}

// pressThroughAPoll clicks with a real pointer, which it holds down until the page has had new figures.
func (b browser) pressThroughAPoll(selector string) {
	b.t.Helper()
	b.eval(fmt.Sprintf("document.querySelector(%q).scrollIntoView({block: 'center'})", selector))
	var x, y float64
	_, err := fmt.Sscan(b.eval(fmt.Sprintf("(r => `${r.x + r.width / 2} ${r.y + r.height / 2}`)(document.querySelector(%q).getBoundingClientRect())", selector)), &x, &y)
	must(b.t, err)
	mouse := func(event string) {
		_, err := chromedp.Call(b.ctx, input.DispatchMouseEvent, input.DispatchMouseEventParams{Type: input.DispatchMouseEventType(event), X: x, Y: y, Button: "left", ClickCount: 1})
		must(b.t, err)
	}
	mouse("mousePressed")
	b.eval("performance.clearResourceTimings()")
	b.await("performance.getEntriesByType('resource').filter(e => e.name.endsWith('/stats')).length > 1", "true")
	mouse("mouseReleased")
}

func (b browser) pick(selector, value string) {
	b.t.Helper()
	b.await(fmt.Sprintf("(e => (e.value = %q, e.dispatchEvent(new Event('change')), e.value))(document.querySelector(%q))", value, selector), value)
}

// faintText lists the visible text whose contrast with its background is under WCAG's 4.5 to 1.
const faintText = `(() => {
	const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
	const luminance = (layers) => {
		for (const colour of layers) { canvas.fillStyle = colour; canvas.fillRect(0, 0, 1, 1); }
		const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map((c) => (c <= 10 ? c / 3294.6 : ((c / 255 + 0.055) / 1.055) ** 2.4));
		return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
	};
	const behind = (e) => (e ? [...behind(e.parentElement), getComputedStyle(e).backgroundColor] : []);
	const hasText = (e) => e.checkVisibility() && [...e.childNodes].some((n) => n.nodeType === Node.TEXT_NODE && n.data.trim());
	return [...document.body.querySelectorAll("*")].filter(hasText).filter((e) => {
		const style = getComputedStyle(e);
		const ratio = luminance(behind(e)) / luminance([...behind(e), e instanceof SVGElement ? style.fill : style.color]);
		return Math.max(ratio, 1 / ratio) < 4.5;
	}).map((e) => e.textContent);
})()`

// smallControls lists those that are too small for a finger.
const smallControls = `[...document.querySelectorAll("button, select, input, summary")]
	.filter((e) => e.checkVisibility() && Math.min(e.offsetWidth, e.offsetHeight) < 44).map((e) => e.outerHTML)`
