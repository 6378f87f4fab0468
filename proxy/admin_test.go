package proxy

import (
	"context"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/tidwall/gjson"
)

func TestConversationsPurgeTakesItsKeptResponsesAndNoOthers(t *testing.T) {
	b := newBench(t, chatEngine, keepsResponses)
	respond := func(fields string) (gjson.Result, string) {
		resp, got := b.post(responsesPath, `{"model":"m","instructions":"Be brief.",`+fields+`}`)
		return gjson.Parse(got), resp.Header.Get("X-Request-Id")
	}
	first, _ := respond(`"input":"my password"`)
	other, _ := respond(`"input":"the weather"`)
	second, id := respond(after(first) + `"input":"forget that"`)
	if resp, got := b.post("/admin/cache/purge?conversation="+id, ""); resp.StatusCode != http.StatusOK {
		t.Fatalf("got %d %s", resp.StatusCode, got)
	}
	b.wantUnknown("", first)
	b.wantUnknown("", second)
	if status, _ := b.call("", http.MethodGet, pathOf(other), ""); status != http.StatusOK || len(b.responseFiles()) != 1 {
		t.Errorf("the other response gives %d, and %d files are left", status, len(b.responseFiles()))
	}
}

func (b *bench) purgeConversation(id string) {
	_, err := b.proxy.admin.Purge(context.Background(), map[string][]string{"conversation": {id}})
	b.must(err)
}

func TestPurgeLeavesTheResponsesOfOthersWithTheSameOpening(t *testing.T) {
	b := newBench(t, chatEngine, keepsResponses)
	respond := func(fields string) (gjson.Result, string) {
		resp, got := b.post(responsesPath, `{"model":"m","instructions":"Be brief.",`+fields+`}`)
		return gjson.Parse(got), resp.Header.Get("X-Request-Id")
	}
	mine, _ := respond(`"input":"hi"`)
	theirs, _ := respond(`"input":"hi"`)
	justBegun, _ := respond(`"input":"hi"`)
	mySecond, _ := respond(after(mine) + `"input":"go on"`)
	theirSecond, _ := respond(after(theirs) + `"input":"go on"`)
	secret, id := respond(after(mySecond) + `"input":"my password"`)
	b.purgeConversation(id)
	for _, gone := range []gjson.Result{mine, mySecond, secret} {
		b.wantUnknown("", gone)
	}
	for _, kept := range []gjson.Result{theirs, theirSecond, justBegun} {
		if next, _ := respond(after(kept) + `"input":"more"`); next.Get("status").Str != "completed" {
			t.Errorf("another's next turn gave %s", next.Raw)
		}
	}
}

func TestPurgeFollowsAConversationToAnotherModel(t *testing.T) {
	long := strings.Repeat("x", 1000)
	for _, by := range []int{0, 1} {
		b := newBench(t, chatEngine)
		ask := func(model, text, rest string) string {
			resp, _ := b.post(chatPath, `{"model":"`+model+`","messages":[{"role":"user","content":"`+long+text+`"}`+rest+`]}`)
			return resp.Header.Get("X-Request-Id")
		}
		const turn = `,{"role":"assistant","content":"Noted."},{"role":"user","content":"Go on."}`
		mine, other := []string{ask("m", "secret", ""), ask("n", "secret", turn)}, ask("n", "public", turn)
		b.purgeConversation(mine[by])
		if s := b.proxy.store; !s.Purged(mine[1-by]) || s.Purged(other) || len(s.History().Latest(9)) != 1 {
			t.Errorf("by turn %d: the other turn purged %v, another chat %v, %d records left", by, s.Purged(mine[1-by]), s.Purged(other), len(s.History().Latest(9)))
		}
	}
}

func TestRequestThatRunsDuringItsPurgeLeavesNoRecord(t *testing.T) {
	purged := make(chan struct{})
	b := newBench(t, func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "text/event-stream")
		emit(w, `data: {"choices":[{"delta":{"content":"Noted."}}]}`+"\n\n")
		select {
		case <-purged:
		case <-r.Context().Done():
		}
		emit(w, "data: [DONE]\n\n")
	})
	resp := b.open(t.Context(), chatPath, `{"model":"m","stream":true,"messages":[{"role":"user","content":"my password"}]}`)
	defer resp.Body.Close()
	b.purgeConversation(resp.Header.Get("X-Request-Id"))
	close(purged)
	_, err := io.ReadAll(resp.Body)
	b.must(err)
	if records := b.proxy.store.History().Latest(9); len(records) > 0 {
		t.Errorf("the store has %d prefix records", len(records))
	}
}

func TestBareSystemPromptJoinsNoConversationsTogether(t *testing.T) {
	b := newBench(t, chatEngine)
	var ids []string
	for _, rest := range []string{"", `,{"role":"user","content":"one"}`, `,{"role":"user","content":"two"}`} {
		resp, _ := b.post(chatPath, `{"model":"m","messages":[{"role":"system","content":"Be brief."}`+rest+`]}`)
		ids = append(ids, resp.Header.Get("X-Request-Id"))
	}
	for _, id := range ids {
		if resp, got := b.post("/admin/cache/purge?conversation="+id, ""); resp.StatusCode != http.StatusOK {
			t.Errorf("got %d %s", resp.StatusCode, got)
		}
	}
}

func TestPurgeOfSomethingUnknownOrOfTwoKindsRemovesNothing(t *testing.T) {
	b := newBench(t, chatEngine)
	b.post(chatPath, `{"model":"m","messages":[{"role":"user","content":"one"}]}`)
	for query, want := range map[string]int{
		"purge?model=": 404, "purge?conversation=": 404, "purge?model=x": 404, "unpin?name=x": 404,
		"purge?model=m&tenant=": 400, "purge?model=m&model=n": 400, "purge?conversation=a&model=m": 400,
	} {
		if resp, got := b.post("/admin/cache/"+query, ""); resp.StatusCode != want || len(b.proxy.store.History().Latest(1)) != 1 {
			t.Errorf("%s gave %d %s", query, resp.StatusCode, got)
		}
	}
}
