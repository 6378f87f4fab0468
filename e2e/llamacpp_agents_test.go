//go:build e2e

package e2e

import (
	"context"
	"encoding/json"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/tidwall/gjson"

	"rekindle/backend"
	"rekindle/backend/enginetest"
	"rekindle/bench"
	"rekindle/bench/rig"
)

// sdkTurn is what testdata/sdk_client.py reports of one call.
type sdkTurn struct {
	ID, Text       string
	Prompt, Cached int
}

func callSDK(t *testing.T, r *rig.Rig, args ...string) (turns map[string]sdkTurn) {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), enginetest.Python(t), append([]string{"testdata/sdk_client.py", r.URL}, args...)...)
	var complaints strings.Builder
	cmd.Stderr = &complaints
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%v\n%s", err, complaints.String())
	}
	must(t, json.Unmarshal(out, &turns))
	return turns
}

func TestToolUsingConversationsOnEveryAPISurviveKill9WithTheOfficialSDKs(t *testing.T) {
	for _, model := range []string{"dense-a.gguf", "hybrid.gguf"} {
		t.Run(model, func(t *testing.T) {
			r := startLlamaCpp(t, model, "--chat-template-file", enginetest.Model(t, "tools-template.jinja"))
			before := callSDK(t, r, "twice")
			wantNoCacheTrouble(t, r)
			crash(t, r)
			after := callSDK(t, r, "stream")
			stats := settledStats(t, r)
			for _, api := range []string{"chat", "completions", "responses", "messages"} {
				got := after[api]
				record, _ := stats.Find(got.ID)
				answered{record, got.Text}.is(t, "restart", "disk", got.Prompt*9/10).says(t, answered{Text: before[api].Text})
				if got.Prompt < 300 || record.PromptTokens != got.Prompt || record.CachedTokens != got.Cached || record.TTFT <= 0 {
					t.Errorf("%s: the SDK saw %+v, and /stats has %+v", api, got, record)
				}
			}
		})
	}
}

func TestASideRequestDoesNotCostTheMainConversationItsCache(t *testing.T) {
	for flags, want := range map[string]string{"-np 2 --cache-ram 0": "memory", "-np 1 --cache-ram 0": "disk"} {
		t.Run(flags, func(t *testing.T) {
			r := startLlamaCpp(t, "dense-a.gguf", strings.Fields(flags)...)
			main := userSays(tinyText(1, 400))
			first := chatWith(t, r, main)
			chatWith(t, r, userSays(" hi"))
			if got := chatWith(t, r, main.with("assistant", first.Text).with("user", " go on")); got.Source != want || got.CachedTokens < first.PromptTokens {
				t.Errorf("got %+v, want the whole first turn from %s", got, want)
			}
		})
	}
}

func TestConcurrentRequestsPrefillTheirSharedPrefixOnce(t *testing.T) {
	r := startLlamaCpp(t, "dense-a.gguf")
	client := bench.NewClient(r.URL, "")
	defer client.Close()
	// The first to arrive may be sent on alone. If its reply is long, the others then share one more prefill.
	for replyTokens, prefills := range map[int]int{1: 1, 300: 2} {
		system, computed := tinyText(uint64(replyTokens), 1000), make([]int, 4)
		var all sync.WaitGroup
		for i := range computed {
			all.Go(func() {
				got, err := client.Chat(t.Context(), bench.Question("tiny", system+tinyText(uint64(10+i), 10), replyTokens))
				if computed[i] = got.PromptTokens - got.CachedTokens; err != nil {
					t.Error(err)
				}
			})
		}
		all.Wait()
		if slices.Sort(computed); computed[len(computed)-1-prefills] > 100 || computed[len(computed)-1] < 1000 {
			t.Errorf("replies of %d tokens: the requests computed %v", replyTokens, computed)
		}
	}
}

func TestACancelledPrefillKeepsWhatWasComputed(t *testing.T) {
	const batch = 64
	r := startLlamaCpp(t, "dense-a.gguf", "-np", "1", "-b", "64", "-c", "32768")
	document := tinyText(1, 30000)
	ctx, cancel := context.WithCancel(t.Context())
	var asking sync.WaitGroup
	asking.Go(func() { _, _ = bench.NewClient(r.URL, "").Chat(ctx, bench.Question("tiny", document, 1)) })
	// Each answer from /slots while the slot is busy takes the engine through another batch.
	engine := backend.NewClient(r.Backends[0].URL, "")
	batches := 0
	until(t, func() bool {
		if slots, _ := engine.Get(t.Context(), "/slots"); gjson.GetBytes(slots, "0.is_processing").Bool() {
			batches++
		}
		return batches == 6
	})
	cancel()
	asking.Wait()
	until(t, func() bool { return len(settledStats(t, r).Recent) > 0 })
	if written := settledStats(t, r).Cache.BytesWritten; written > 15000*tinyTokenBytes {
		t.Errorf("the engine went on for %d tokens after the client had left", written/tinyTokenBytes)
	}
	crash(t, r)
	if got := chatWith(t, r, userSays(document[:3*300])); got.Source != "disk" || got.CachedTokens < 2*batch {
		t.Errorf("after the cancelled prefill: %+v", got)
	}
}

func TestAConversationComesBackFromDiskAfterAnIdleUnload(t *testing.T) {
	r := startLlamaCpp(t, "dense-a.gguf", "--sleep-idle-seconds", "2")
	prompt := userSays(tinyText(1, 300))
	chatWith(t, r, prompt)
	hit := chatWith(t, r, prompt)
	engine := backend.NewClient(r.Backends[0].URL, "")
	// This also shows that rekindle's health checks let the engine fall asleep.
	until(t, func() bool {
		props, _ := engine.Get(t.Context(), "/props")
		return gjson.GetBytes(props, "is_sleeping").Bool()
	})
	chatWith(t, r, prompt).is(t, "warm", "disk", 300).says(t, hit)
}
