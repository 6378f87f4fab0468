//go:build e2e

package e2e

import (
	"cmp"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/chromedp/chromedp"
	"github.com/sashabaranov/go-openai"

	"rekindle/backend"
	"rekindle/backend/enginetest"
	"rekindle/bench"
	"rekindle/bench/rig"
)

const desktopWidth, phoneWidth = 1280, 360

// With REKINDLE_SCREENSHOTS and REKINDLE_SCREENSHOT_MODEL, this makes the picture in the README.
func TestTheDashboardShowsRealTrafficLive(t *testing.T) {
	weights := cmp.Or(os.Getenv("REKINDLE_SCREENSHOT_MODEL"), enginetest.Model(t, "dense-a.gguf"))
	model := strings.TrimSuffix(filepath.Base(weights), ".gguf")
	r := start(t, rig.Options{Backends: []backend.Config{enginetest.LlamaCpp(t, "dense-a.gguf", "-m", weights, "--alias", model)}})
	b := openBrowser(t)
	b.do(chromedp.Navigate(r.URL))
	b.sees("#empty", "No requests yet", r.URL+"/v1/chat/completions", model)
	b.sees("#backends", "Ready", r.Backends[0].URL)
	b.look("empty", desktopWidth, "light")
	b.look("empty-phone", phoneWidth, "dark")

	client := bench.NewClient(r.URL, "")
	client.IgnoreEOS = true
	sizer, err := bench.NewSizer(t.Context(), client, model)
	must(t, err)
	ask := func(system, question string) {
		request := bench.Question(model, question, 4)
		request.Messages = append([]openai.ChatCompletionMessage{{Role: "system", Content: system}}, request.Messages...)
		_, err := client.Chat(t.Context(), request)
		must(t, err)
		must(t, r.Settle(t.Context()))
	}
	sizes := []int{256, 512, 1024, 2048}
	askOfSize := func(tokens int) { ask(bench.Text(uint64(tokens), sizer.Words(tokens)), "Who was where?") }
	for _, tokens := range sizes {
		askOfSize(tokens)
		askOfSize(tokens)
		must(t, r.Forget(t.Context()))
		askOfSize(tokens)
	}
	r.Kill()
	b.sees("#status", "No answer")
	must(t, r.Launch(t.Context()))
	for _, tokens := range sizes {
		askOfSize(tokens)
	}
	askOfSize(2048)
	must(t, r.Forget(t.Context()))
	askOfSize(1024)
	for _, now := range []string{"09:41", "09:42", "09:44"} {
		ask("Current time: "+now+"\n"+bench.Text(1, sizer.Words(512)), "Who was where?")
	}
	askOfSize(2048)

	b.sees("#status", "Live")
	b.sees("#misses", "Diverged in the system prompt: a date or counter", "2 requests", "drop_lines", "New prompt")
	b.await("document.querySelectorAll('#recent tr').length", "10")
	b.sees("#recent", "cold", "prefix", "warm", "restart", "a date or counter")
	b.sees("#tiles", "from disk", "of tokens", "of 20\u00a0GiB")
	b.sees("#method", "is an estimate")
	b.await("[...document.querySelectorAll('#plot .series')].map(s => s.classList[1] + s.querySelectorAll('path').length)", "cold4,prefix4,warm4,restart4")

	const background = "getComputedStyle(document.body).backgroundColor"
	b.look("phone", phoneWidth, "light")
	b.await("document.querySelector('#plot svg').clientWidth < 360", "true")
	b.look("light", desktopWidth, "light")
	light := b.eval(background)
	b.look("dark", desktopWidth, "dark")
	if b.eval(background) == light {
		t.Errorf("the dark page is %s too", light)
	}
	b.do(chromedp.Click("#theme"))
	b.await(background, light)
	b.await("performance.getEntriesByType('resource').every(e => e.name.startsWith(location.origin))", "true")
}

func TestTheDashboardAsksForAKeyAndShowsATenantItsOwnTextAsText(t *testing.T) {
	const hostile = `<img src=x onerror="document.title='run'"></option></script>'"&amp;`
	r := start(t, rig.Options{
		Backends: []backend.Config{enginetest.LlamaCpp(t, "dense-a.gguf", "--alias", hostile)}, APIKey: "root",
		Settings: map[string]any{"key": []map[string]any{
			{"tenant": "a", "token": "clé-a"}, {"tenant": "b", "token": "key-b"}, {"admin": true, "token": "root"},
		}},
	})
	b := openBrowser(t)
	signIn := func(key string) {
		b.sees("#login", "Enter your key")
		b.do(chromedp.SetValue("#key", key), chromedp.Click("#login button"))
	}
	b.do(chromedp.Navigate(r.URL))
	signIn("wrong")
	b.sees("#refused", "not one of this proxy's keys")
	b.look("key", phoneWidth, "light")
	signIn("root")
	b.sees("#empty", "REKINDLE_API_KEY", "<img src=x")

	for key, model := range map[string]string{"clé-a": hostile + strings.Repeat("W", 300), "key-b": "model-of-b"} {
		client := bench.NewClient(r.URL, key)
		client.IgnoreEOS = true
		_, err := client.Chat(t.Context(), bench.Question(model, "Hello", 2))
		must(t, err)
	}
	b.sees("#recent", hostile, "model-of-b")
	b.sees("#backends", hostile)
	b.look("hostile", phoneWidth, "light")
	b.await("document.title + document.querySelectorAll('main img, main script').length", "rekindle0")

	b.do(chromedp.Click("#forget"))
	signIn("clé-a")
	b.do(chromedp.Reload())
	b.sees("#recent", hostile)
	b.await("document.querySelector('#model').textContent", hostile)
	if page := b.eval("document.body.textContent"); strings.Contains(page, "model-of-b") || strings.Contains(page, r.Backends[0].URL) {
		t.Errorf("tenant a sees what is not its own:\n%s", page)
	}
	b.look("tenant", desktopWidth, "light")
}
