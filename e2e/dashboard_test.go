//go:build e2e

package e2e

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"math"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/chromedp/chromedp"
	"github.com/sashabaranov/go-openai"
	"github.com/tidwall/gjson"

	"rekindle/backend"
	"rekindle/backend/enginetest"
	"rekindle/bench"
	"rekindle/bench/rig"
	"rekindle/proxy"
	"rekindle/proxy/stats"
)

// streamAs sends a streamed chat with a key, waits for its save, and returns the proxy's record of it.
func streamAs(t *testing.T, r *rig.Rig, key, model string, messages transcript) stats.Request {
	t.Helper()
	client := bench.NewClient(r.URL, key)
	defer client.Close()
	client.IgnoreEOS = true
	_, err := client.Chat(t.Context(), openai.ChatCompletionRequest{Model: model, Messages: messages, MaxTokens: 4})
	must(t, err)
	return allStats(t, r).Recent[0]
}

// askUnstreamed is streamAs for a chat that does not stream, with no key.
func askUnstreamed(t *testing.T, r *rig.Rig, model string, messages transcript) stats.Request {
	t.Helper()
	post(t, r.URL, chatAPI, object{"model": model, "messages": messages, "max_tokens": 4, "ignore_eos": true})
	return allStats(t, r).Recent[0]
}

func allStats(t *testing.T, r *rig.Rig) (all proxy.Stats) {
	t.Helper()
	must(t, json.Unmarshal(settledStats(t, r).Raw, &all))
	return all
}

func underSystem(system string) transcript {
	return transcript{}.with("system", system).with("user", "Who was where?")
}

// seesSpeedUp waits until the page states the ratio of two times to first token, but for rounding.
func (b browser) seesSpeedUp(selector string, cold, hit float64) {
	b.t.Helper()
	b.sees(selector, "×")
	shown, err := strconv.ParseFloat(b.eval(fmt.Sprintf("parseFloat(document.querySelector(%q).innerText)", selector)), 64)
	if want := cold / hit; err != nil || math.Abs(shown-want) > 0.08*want {
		b.t.Errorf("%s states a speed-up of %v (%v), but it was %.1f", selector, shown, err, want)
	}
}

// seesDetails opens a request's row, and waits for each text in its details.
func (b browser) seesDetails(id string, texts ...string) {
	b.t.Helper()
	b.click(fmt.Sprintf("tr[data-id=%q] td.model", id))
	b.sees("#details", append(texts, id)...)
}

func (b browser) closeDetails() {
	b.t.Helper()
	b.do(chromedp.Click("#request button"))
	b.lacks("#request", "Request")
}

// failRequest sends a body that the engine refuses, and returns the proxy's record of it, whose message must be the engine's own.
func failRequest(t *testing.T, r *rig.Rig, body fields) stats.Request {
	t.Helper()
	_, err := postForReply(r.URL+"/v1/chat/completions", body, nil)
	failed := allStats(t, r).Recent[0]
	first, _, _ := strings.Cut(failed.Error, "\n")
	if quoted, _ := json.Marshal(first); err == nil || first == "" || !strings.Contains(err.Error(), first) && !strings.Contains(err.Error(), strings.Trim(string(quoted), `"`)) {
		t.Fatalf("the client got %v, and the record has %q", err, failed.Error)
	}
	failed.Error = first
	return failed
}

// runLong sends a chat whose reply goes on until it is stopped.
func runLong(t *testing.T, client *bench.Client, model string) (stop func()) {
	ctx, cancel := context.WithCancel(t.Context())
	var running sync.WaitGroup
	running.Go(func() { _, _ = client.Chat(ctx, bench.Question(model, "Go on for long.", 8000)) }) // it is to be cut short
	return func() {
		cancel()
		running.Wait()
	}
}

// With REKINDLE_SCREENSHOTS and REKINDLE_SCREENSHOT_MODEL, this makes the picture in the README.
func TestTheDashboardShowsRealTrafficLive(t *testing.T) {
	weights := cmp.Or(os.Getenv("REKINDLE_SCREENSHOT_MODEL"), enginetest.Model(t, "dense-a.gguf"))
	model := strings.TrimSuffix(filepath.Base(weights), ".gguf")
	r := start(t, rig.Options{Backends: []backend.Config{enginetest.LlamaCpp(t, "dense-a.gguf", "-m", weights, "--alias", model)}, Settings: object{"cache": object{"max_size": "20GiB"}}})
	b := openBrowser(t)
	b.do(chromedp.Navigate(r.URL))
	b.sees("#counts", "No requests yet")
	b.sees("#start", "0 of 3", r.URL+"/v1/chat/completions", model, "max_tokens")
	b.sees("#backends", "Ready", r.Backends[0].URL)
	b.look("empty", desktopWidth, "light")
	b.look("empty-phone", phoneWidth, "dark")

	client := bench.NewClient(r.URL, "")
	defer client.Close()
	client.IgnoreEOS = true
	t.Log("A first request shows while it runs.")
	stop := runLong(t, client, model)
	b.sees("#running", "running", model, "s so far")
	b.sees("#counts", "1 running")
	b.look("running", desktopWidth, "light")
	stop()
	b.lacks("#running", model)
	for range 2 {
		askUnstreamed(t, r, model, userSays("Hello"))
	}
	b.sees("#counts", "3 in all")
	b.sees("#start", "1 of 3") // "Hello" is no long prompt

	sizer, err := bench.NewSizer(t.Context(), client, model)
	must(t, err)
	askOfSize := func(tokens int) stats.Request {
		return askUnstreamed(t, r, model, underSystem(bench.Text(uint64(tokens), sizer.Words(tokens))))
	}
	sizes := []int{256, 512, 1024, 2048}
	var cold, restarted stats.Request
	for _, tokens := range sizes {
		cold = askOfSize(tokens)
		askOfSize(tokens)
		must(t, r.Forget(t.Context()))
		askOfSize(tokens)
	}
	b.sees("#start", "2 of 3", "Restart the engine")

	t.Log("Without the proxy the figures are marked stale, and its last requests outlast it.")
	r.Kill()
	b.sees("#status", "No answer")
	b.sees("#notices", "stale")
	b.lacks("#backends", "Ready")
	b.look("stale", desktopWidth, "light")
	must(t, r.Launch(t.Context()))
	b.sees("#status", "Live")
	b.seesDetails(cold.ID, "New prompt")
	b.closeDetails()
	b.await("document.activeElement.closest('tr')?.dataset.id", cold.ID)
	b.eval("document.activeElement.blur()") // or its row would stay in the table

	t.Log("The speed-up compares one model at one size.")
	for _, tokens := range sizes {
		restarted = askOfSize(tokens)
	}
	b.sees(".tile.speed", "after a restart", "at 2K tokens")
	b.seesSpeedUp(".tile.speed .value", cold.TTFT, restarted.TTFT)
	b.seesSpeedUp("#states .gain.restart", cold.TTFT, restarted.TTFT)
	b.sees("#start", "3 of 3")

	manual := filepath.Join(t.TempDir(), "manual.txt")
	must(t, os.WriteFile(manual, []byte(bench.Text(512, sizer.Words(512))), 0o600))
	wantOutput(t, "handbook", "cache", "warm", manual, "--pin", "handbook", "--model", model, "--config", r.ConfigPath)
	var dated stats.Request
	for _, now := range []string{"09:41", "09:42", "09:44"} {
		dated = streamAs(t, r, "", model, underSystem("Current time: "+now+"\n"+bench.Text(1, sizer.Words(512))))
	}
	askOfSize(2048)
	b.sees("#misses", "Diverged in the system prompt: a date or counter", "2 requests", "drop_lines", "New prompt")
	b.await("document.querySelectorAll('#recent tr').length", "10")
	b.sees("#tiles", "Time saved", "from disk", "Prefilled twice", "of tokens")
	b.sees("#store", "of 20\u00a0GiB", model, "tokens", "MiB", "handbook")
	b.sees("#method", "is an estimate")
	b.sees("#charts", "Time saved from disk", "Hit rate", "Prefilled twice", "restart")
	b.await("['.day.restart', '.day.prefix', '.day.wait', '.series.restart path'].every(s => document.querySelector('#charts ' + s))", "true")
	b.await("document.querySelector('.tile.hits .value').innerText.startsWith(document.querySelectorAll('#charts figcaption b')[1].innerText)", "true")
	wantOutput(t, "SAVED BY DISK", "stats", "--url", r.URL, "--since", "7d")
	wantRefusal(t, "7d", "stats", "--url", r.URL, "--since", "7")
	b.await("[...document.querySelectorAll('#plot .series')].map(s => s.classList[1] + s.querySelectorAll('path').length)", "cold4,prefix4,warm4,restart4")

	const background = "getComputedStyle(document.body).backgroundColor"
	b.look("phone", phoneWidth, "light")
	b.await("document.querySelector('#plot svg').clientWidth < 360", "true")
	b.await("[...document.querySelectorAll('#recent tr:first-child .number')].map(e => getComputedStyle(e, '::before').content)", `"Cached","First token"`)
	b.look("phone-dark", phoneWidth, "dark")
	b.look("light", desktopWidth, "light")
	light := b.eval(background)
	b.look("dark", desktopWidth, "dark")
	if b.eval(background) == light {
		t.Errorf("the dark page is %s too", light)
	}

	t.Log("A request has its details, and a failed one the engine's message.")
	b.seesDetails(dated.ID, "a date or counter", "drop_lines", fmt.Sprint("Prompt\n", dated.PromptTokens), "First token", "Total")
	b.look("details", desktopWidth, "dark")
	b.closeDetails()
	failed := failRequest(t, r, fields{"model": model, "messages": userSays(tinyText(1, 9000))})
	b.sees("#recent tr:first-child", "failed", "exceeds the available context size")
	b.lacks("#recent", "unknown")
	b.seesDetails(failed.ID, "Failed with status 400", failed.Error)
	b.look("failure", phoneWidth, "light")
	b.closeDetails()

	t.Log("The legend follows both pickers.")
	streamAs(t, r, "", "other", userSays("Hello"))
	b.await("document.querySelector('#model').value", "other")
	b.lacks("#states", "as fast as cold")
	b.sees("#recent tr:first-child .model", model+" as other")
	b.pick("#model", model)
	b.seesSpeedUp("#states .gain.restart", cold.TTFT, restarted.TTFT)
	b.pick("#size", "512")
	rows := allStats(t, r).ByContext
	at := slices.IndexFunc(rows, func(row stats.ContextRow) bool { return row.Model == model && row.Context == 512 })
	b.sees("#states > :first-child", fmt.Sprint("median of ", rows[at].States[stats.Cold].Timed))

	t.Log("A restart that was not restored is a row of its own.")
	unsaved := object{"model": model, "messages": underSystem(bench.Text(7, sizer.Words(2048))), "max_tokens": 4, "prompt_cache_retention": "in_memory"}
	post(t, r.URL, chatAPI, unsaved)
	must(t, r.Forget(t.Context()))
	r.KillEngines()
	must(t, r.WaitReady(t.Context()))
	post(t, r.URL, chatAPI, unsaved)
	b.pick("#size", "2048")
	b.sees("#recent tr:first-child", "not restored")
	b.sees("#states", "not restored", "computed after a restart")
	b.seesSpeedUp(".tile.speed .value", allStats(t, r).ByContext[at+2].States[stats.Cold].TTFT.P50, restarted.TTFT)
	restarts := allStats(t, r).Restarts
	twoRows := regexp.MustCompile(fmt.Sprintf(`\nrestart +%d .*\nnot restored +%d `, restarts[stats.Restored].Count, restarts[stats.NotRestored].Count))
	if out := wantOutput(t, "NOT RESTORED", "stats", "--url", r.URL); !twoRows.MatchString(out) {
		t.Errorf("stats printed:\n%s", out)
	}

	proveUnstreamedTimings(t, r.URL, model, tinyText, "/completion")

	t.Log("A row of an earlier day keeps its time.")
	b.eval("Date = class extends Date { constructor(...given) { super(...(given.length ? given : [Date.now() + 2 * 86400e3])) } }")
	b.await(`/[a-z].* \d\d:\d\d:\d\d$/i.test(document.querySelector("#recent .time").innerText)`, "true")

	b.look("failed", desktopWidth, "dark")
	b.do(chromedp.Click("#theme"))
	b.await(background, light)
	b.await("performance.getEntriesByType('resource').every(e => e.name.startsWith(location.origin))", "true")
}

func TestTheDashboardAndStatsSayThatNothingIsSavedAndHowToFixIt(t *testing.T) {
	config := enginetest.LlamaCpp(t, "dense-a.gguf")
	at := slices.Index(config.Command, "--slot-save-path")
	config.Command, config.SlotDir = slices.Delete(config.Command, at, at+2), ""
	config, _ = ownEngine(t, config)
	r := start(t, rig.Options{Backends: []backend.Config{config}})
	streamAs(t, r, "", "m", userSays(tinyText(1, 300)))
	b := openBrowser(t)
	b.do(chromedp.Navigate(r.URL))
	b.sees("#status", "not saving")
	b.sees("#notices", "Nothing is saved", "--slot-save-path")
	b.sees("#start", "a restart of the engine loses its cache")
	b.lacks("main", "comes back from disk")
	b.look("unsaved", desktopWidth, "light")
	wantOutput(t, "--slot-save-path", "stats", "--url", r.URL)
}

// The engine is a fake, which says nothing of its first token, and holds a stream for as long as the test needs.
func TestTheDashboardSaysWhatCouldNotBeTimedAndWhatBecameOfARunningRequest(t *testing.T) {
	var reply atomic.Value
	engine := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Method == http.MethodGet {
			fmt.Fprint(w, `{"data":[{"id":"m"}]}`)
			return
		}
		if body, _ := io.ReadAll(r.Body); gjson.GetBytes(body, "stream").Bool() {
			<-r.Context().Done()
			return
		}
		fmt.Fprintf(w, `{"choices":[{"message":{"content":"hi"}}]%s}`, reply.Load())
	}))
	t.Cleanup(engine.Close)
	r := start(t, rig.Options{Backends: []backend.Config{{URL: engine.URL, Kind: "openai"}}})
	b := openBrowser(t)
	b.do(chromedp.Navigate(r.URL))
	client := bench.NewClient(r.URL, "")
	defer client.Close()

	t.Log("A slow click on a running row lands.")
	stop := runLong(t, client, "m")
	b.sees("#running", "so far")
	b.pressThroughAPoll("#running td.reason")
	b.sees("#details", "So far")
	stop()
	b.sees("#plot", "A cancelled request is not timed")

	t.Log("The focus returns to a row, however many have come since its details were opened.")
	first := allStats(t, r).Recent[0]
	reply.Store("")
	for range 11 {
		askUnstreamed(t, r, "m", userSays("Hello"))
	}
	b.sees("#counts", "12 in all")
	b.closeDetails()
	b.await("document.activeElement.closest('tr')?.dataset.id", first.ID)

	t.Log("What cannot be timed or priced says so.")
	b.sees("#plot", "reported no token counts")
	reply.Store(`,"usage":{"prompt_tokens":1000,"prompt_tokens_details":{"cached_tokens":900}}`)
	askUnstreamed(t, r, "m", userSays("Hello"))
	b.sees("#plot", "does not say when")
	b.sees("#states", "in all; first token not timed")
	b.sees("#recent tr:first-child", "not timed", "in all")
	b.sees(".tile.saved", "900 reused tokens with no price")
	b.lacks(".tile.saved", "0\u00a0ms")
	b.look("untimed", phoneWidth, "light")
	wantOutput(t, "Not timed: 12 replies", "stats", "--url", r.URL)
	wantOutput(t, "no price until a miss of their model is timed: 900 tokens", "stats", "--url", r.URL)

	t.Log("The page draws what takes days, or a change of model, to come about.")
	b.eval(`window.fetch = ((real) => async (...asked) => {
		const stats = await (await real(...asked)).json();
		if (stats.days) stats.days.unshift({...stats.days[0], date: stats.since, saved: {disk_ms: 5000}});
		return Response.json({...stats, recompute: {pending_pins: 2, tokens: 4000, used_tokens: 1000}});
	})(window.fetch.bind(window))`)
	b.sees("#stored", "2 pinned prompts to go", "4,000 tokens done, 25% used")
	b.await("(([first, ...rest]) => first.x.baseVal.value < rest.at(-1)?.x.baseVal.value && first.height.baseVal.value > 50 && first.textContent)(document.querySelectorAll('#charts .day.restart'))", "5\u00a0s")
	b.look("days", desktopWidth, "light")

	t.Log("A request that dies with the proxy says so.")
	stop = runLong(t, client, "m")
	b.click("#running td.model")
	b.sees("#details", "So far")
	r.Kill()
	stop()
	b.sees("#details", "stopped answering while this request ran")
	must(t, r.Launch(t.Context()))
	b.sees("#details", "died with the proxy")
}

func TestTheDashboardShowsWhichModelOfAGroupIsLoaded(t *testing.T) {
	var group []backend.Config
	for _, name := range []string{"a", "b"} {
		config := enginetest.LlamaCpp(t, "dense-"+name+".gguf")
		config.OnDemand, config.Group, config.Models = true, "gpu", map[string]string{"model-" + name: name}
		group = append(group, config)
	}
	r := start(t, rig.Options{Backends: group})
	b := openBrowser(t)
	b.do(chromedp.Navigate(r.URL))
	for _, step := range [][3]string{{"model-a", "Ready", "Not loaded"}, {"model-b", "Not loaded", "Ready"}} {
		streamAs(t, r, "", step[0], userSays("Hello"))
		b.sees("#backends li:first-child", "model-a", step[1], "on demand")
		b.sees("#backends li:last-child", "model-b", step[2])
		b.sees("#status.good", "Live")
	}
	askUnstreamed(t, r, "model-b", userSays(tinyText(1, 300)))
	b.sees("#stored", "model-b")
	b.lacks("main", ".gguf")
	b.look("on-demand", desktopWidth, "light")
}

func TestTheDashboardShowsATenantOnlyItsOwnAndNothingOnceItsKeyIsGone(t *testing.T) {
	const hostile = `<img src=x onerror="document.title='run'"></option></script>'"&amp;`
	config, engine := ownEngine(t, enginetest.LlamaCpp(t, "dense-a.gguf", "--alias", hostile))
	r := start(t, rig.Options{
		Backends: []backend.Config{config}, APIKey: "root",
		Settings: map[string]any{"key": []map[string]any{
			{"tenant": "alice", "token": "clé-a", "quota": "4MiB"}, {"tenant": "bob", "token": "key-b"}, {"admin": true, "token": "root"},
		}},
	})
	b := openBrowser(t)
	signIn := func(key string) {
		b.sees("#login", "Enter your key")
		b.do(chromedp.SetValue("#key", key), chromedp.Click("#login button"))
	}
	b.do(chromedp.Navigate(r.URL))
	signIn("wr\x00ong\x7f")
	b.sees("#refused", "not one of this proxy's keys")
	b.look("key", phoneWidth, "light")
	signIn("\u200broot\x01 ")
	b.sees("#start", "REKINDLE_API_KEY", "<img src=x")

	t.Log("Names stay text, tell models apart, and leave room for the tenant.")
	long := hostile + strings.Repeat("W", 300)
	streamAs(t, r, "clé-a", long, userSays("Hello"))
	streamAs(t, r, "key-b", "/models/q4/of-bob.gguf", userSays(tinyText(9, 200)))
	streamAs(t, r, "key-b", "/models/q8/of-bob.gguf", userSays("Hello"))
	b.sees("#recent", "<img src=x", "q4/of-bob.gguf", "q8/of-bob.gguf")
	b.sees("#model", "q4/of-bob.gguf", "q8/of-bob.gguf")
	b.sees("#backends", "<img src=x")
	for name, width := range map[string]int64{"hostile": desktopWidth, "hostile-phone": phoneWidth} {
		b.look(name, width, "light")
		b.await("[...document.querySelectorAll('#recent .tenant')].filter(e => e.getBoundingClientRect().right <= e.closest('td').getBoundingClientRect().right + 1).map(e => e.innerText)", "bob,bob,alice")
	}
	b.await("document.title + document.querySelectorAll('main img, main script').length", "rekindle0")

	t.Log("A full quota gets advice about the quota.")
	for _, seed := range []uint64{1, 2, 3, 4, 1} {
		must(t, r.Forget(t.Context()))
		streamAs(t, r, "clé-a", long, userSays(tinyText(seed, 900)))
	}
	b.sees("#stored", "alice", "of a quota of 4\u00a0MiB", "bob", "no quota", "tokens")
	b.sees("#misses", "Raise the tenant's quota")
	b.look("admin", desktopWidth, "dark")
	b.do(chromedp.Click("#forget"))
	signIn("clé-a")
	b.do(chromedp.Reload())
	b.sees("#misses", "little quota left", "Tell whoever runs this proxy")
	b.sees("#notices", "The quota of alice", "ask whoever runs this proxy")
	b.lacks("body", "config")
	b.lacks("body", "Restart the engine")
	b.click("#recent td.model")
	b.sees("#details", "X-Request-Id")
	b.sees("#stored", "alice", "of a quota of 4\u00a0MiB", "tokens")
	if page := b.eval("document.body.innerHTML"); strings.Contains(page, "bob") || strings.Contains(page, config.URL) {
		t.Errorf("alice sees what is not hers:\n%s", page)
	}
	b.closeDetails()

	t.Log("A tenant sees that its model is down.")
	engine.Kill()
	b.sees("#status.bad", "1 model down")
	b.sees("#notices", "<img src=x", "is down")
	b.look("tenant", desktopWidth, "light")
	b.look("tenant-phone", phoneWidth, "dark")

	t.Log("Forgetting the key clears the page, even with the proxy gone.")
	r.Kill()
	b.sees("#notices", "stale")
	b.do(chromedp.Click("#forget"))
	b.sees("#login", "Enter your key")
	if page := b.eval("document.body.innerHTML + JSON.stringify(sessionStorage)"); strings.Contains(page, "alice") || strings.Contains(page, "WWW") || strings.Contains(page, "clé") {
		t.Errorf("something of alice's is left:\n%s", page)
	}
}

// proveDashboard is a step of the tests of vLLM and MLX.
func proveDashboard(t *testing.T, p pluginRig) {
	prompt := underSystem(tinyTokens(40, 900))
	cold := askUnstreamed(t, p.Rig, p.model, prompt)
	must(t, p.Forget(t.Context()))
	warm := askUnstreamed(t, p.Rig, p.model, prompt)
	if want := warm.PromptTokens - 1 - warm.CachedTokens; cold.PrefilledTwice != 0 || warm.PrefilledTwice != want {
		t.Errorf("prefilled twice: %d and %d, want 0 and %d", cold.PrefilledTwice, warm.PrefilledTwice, want)
	}
	failed := failRequest(t, p.Rig, fields{"model": p.model, "messages": []fields{{"role": "user", "content": []fields{{"type": "nonsense"}}}}, "temperature": "hot"})

	b := openBrowser(t)
	b.do(chromedp.Navigate(p.URL))
	b.sees("#status.good", "Live")
	b.sees("#backends", "Ready", p.Backends[0].URL)
	b.sees("#stored", "tokens", "MiB")
	b.pick("#size", "1024")
	b.sees("#states .gain.warm", "as fast as cold")
	b.sees(".tile.saved", "s from disk")
	b.lacks("#recent", "not timed")
	b.seesDetails(warm.ID, "warm", "Lookup and restore", "Prefill", "Between tokens")
	b.closeDetails()
	b.seesDetails(failed.ID, failed.Error)
	b.closeDetails()
	b.look(p.Backends[0].Kind, desktopWidth, "light")
}
