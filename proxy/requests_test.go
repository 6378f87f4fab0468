package proxy

import (
	"encoding/json"
	"net/http"
	"reflect"
	"strings"
	"testing"
	"time"

	"rekindle/cache"
	"rekindle/proxy/admin"
	"rekindle/proxy/stats"
)

func withTenants(o *Options) {
	o.Keys = []Key{{Tenant: "a", Token: "ka"}, {Tenant: "b", Token: "kb"}, {Token: "root", Admin: true}}
}

func fetchAs[T any](b *bench, path, key string) (body T) {
	b.Helper()
	_, text := b.fetch(path, key)
	b.must(json.Unmarshal([]byte(text), &body))
	return body
}

func TestARequestIsListedAsRunningToItsTenantUntilItEnds(t *testing.T) {
	proceed := make(chan struct{})
	b := newBench(t, func(w http.ResponseWriter, _ *http.Request) {
		emit(w, roleEvent)
		<-proceed
		emit(w, tokenEvent)
		<-proceed
		emit(w, finishEvent+usageEvent+doneEvent)
	}, withTenants)
	defer close(proceed)
	b.open(t.Context(), chatPath, streamRequest, "X-Api-Key", "ka")
	for _, want := range []stats.Phase{stats.Prefilling, stats.Answering} {
		s := b.awaitStats("ka", func(s Stats) bool { return len(s.Running) == 1 && s.Running[0].Phase == want })
		if r := s.Running[0]; r.Model != "m" || r.Elapsed <= 0 || len(s.Recent) > 0 || len(fetchAs[Stats](b, "/stats", "kb").Running) > 0 {
			t.Errorf("%s: got %+v, or tenant b sees it", want, s.Report)
		}
		proceed <- struct{}{}
	}
	if s := b.awaitStats("root", func(s Stats) bool { return len(s.Recent) == 1 }); len(s.Running) > 0 {
		t.Errorf("it is both running and finished: %+v", s.Running)
	}
}

func (b *bench) awaitStats(key string, ready func(Stats) bool) (s Stats) {
	b.Helper()
	for deadline := time.Now().Add(time.Minute); time.Now().Before(deadline); time.Sleep(5 * time.Millisecond) {
		s = fetchAs[Stats](b, "/stats", key)
		if ready(s) {
			return s
		}
	}
	b.Fatalf("gave up waiting: %+v", s)
	return s
}

func TestAnEnginesMessageIsShownToItsTenantAndAdminsAndKeptNowhere(t *testing.T) {
	const said = `{"error":{"message":"cannot read: a secret question"}}`
	for name, c := range map[string]struct {
		path  string
		reply http.HandlerFunc
	}{
		"a refusal":           {chatPath, answers(http.StatusBadRequest, said)},
		"in a stream":         {chatPath, streams(tokenEvent + "data: " + said + "\n\n")},
		"an error line":       {chatPath, streams(tokenEvent + `error: {"message":"cannot read: a secret question"}` + "\n\n")},
		"a failed response":   {"/v1/responses", streams(`data: {"type":"response.failed","response":` + said + "}\n\n")},
		"an Anthropic stream": {"/v1/messages", streams("event: error\ndata: " + said + "\n\n")},
	} {
		t.Run(name, func(t *testing.T) {
			b := newBench(t, c.reply, withTenants)
			b.open(t.Context(), c.path, streamRequest, "X-Api-Key", "ka")
			for _, key := range []string{"ka", "root"} {
				if got := b.awaitStats(key, func(s Stats) bool { return len(s.Recent) > 0 }).Recent[0]; got.Error != "cannot read: a secret question" {
					t.Errorf("%s is shown %+v", key, got)
				}
			}
			_, elsewhere := b.fetch("/stats", "kb")
			elsewhere += b.scrape("root")
			for _, content := range b.files() {
				elsewhere += content
			}
			b.mu.Lock()
			defer b.mu.Unlock()
			if elsewhere += b.log.String(); strings.Contains(elsewhere, "secret") {
				t.Errorf("the message got out:\n%s", elsewhere)
			}
		})
	}
}

func TestEachTenantHasItsOwnTokensPrefilledTwice(t *testing.T) {
	b := newBench(t, countedReply, withTenants)
	for _, key := range []string{"ka", "kb", "ka"} {
		b.post(chatPath, streamRequest, "X-Api-Key", key)
	}
	for key, want := range map[string][3]int64{"ka": {2000, 1800, 99}, "kb": {1000, 900, 0}, "root": {3000, 2700, 99}} {
		if u := fetchAs[Stats](b, "/stats", key).Reuse; [3]int64{u.PromptTokens, u.CachedTokens, u.PrefilledTwice} != want {
			t.Errorf("%s: got %+v, want %v", key, u, want)
		}
	}
	b.scrape("ka", `rekindle_prefilled_twice_tokens_total{cause="remainder",gen_ai_request_model="m",pattern="",tenant="a"} 99`,
		`rekindle_reuse_tokens{kind="prompt"} 2000`, "rekindle_next_turn_used_tokens_total 0")
}

func TestATenantSeesThatItsModelIsDownButNotTheBackend(t *testing.T) {
	b := newBench(t, countedReply, withTenants)
	b.awaitStats("ka", func(s Stats) bool {
		return reflect.DeepEqual(s.Models[0], ModelStats{Name: "m", State: "running", NotSaving: true})
	})
	b.engine.Close()
	b.awaitStats("ka", func(s Stats) bool {
		return reflect.DeepEqual(s.Models[0], ModelStats{Name: "m", State: "down", NotSaving: false})
	})
	if _, text := b.fetch("/stats", "ka"); strings.Contains(text, "127.0.0.1") {
		t.Errorf("the tenant is shown the backend: %s", text)
	}
}

func TestWhatIsStoredIsListedOnceForAllAndShownToEachTenantApart(t *testing.T) {
	b := newBench(t, countedReply, withTenants)
	save := func(tenant, salt string) {
		chain := cache.Chain{Namespace: cache.Namespace{Fingerprint: "f", Tenant: tenant, Salt: salt, Label: "of-" + tenant}, BlockTokens: 4, Tokens: []int32{1, 2, 3, 4}}
		b.must(b.proxy.store.Save(t.Context(), chain, func(int) ([]byte, error) { return make([]byte, 1000), nil }))
		b.must(b.proxy.store.Pin(t.Context(), "pin-"+tenant, chain))
	}
	save("a", "")
	save("a", "salt")
	save("b", "")
	all, own := fetchAs[admin.Stored](b, "/stats/stored", "root"), fetchAs[admin.Stored](b, "/stats/stored", "ka")
	if len(all.Models) != 2 || len(all.Pins) != 2 || !own.Time.Equal(all.Time) {
		t.Errorf("the admin sees %+v, and the store was read at %v again", all, own.Time)
	}
	if len(own.Models) != 1 || own.Models[0].Model != "of-a" || own.Models[0].Bytes != 2000 || len(own.Pins) != 1 || own.Pins[0].Name != "pin-a" {
		t.Errorf("tenant a sees %+v", own)
	}
	if resp, _ := b.fetch("/stats/stored", ""); resp.StatusCode != http.StatusUnauthorized {
		t.Errorf("without a key: %s", resp.Status)
	}
}
