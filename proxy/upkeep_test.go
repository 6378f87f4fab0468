package proxy

import (
	"net/http"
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
