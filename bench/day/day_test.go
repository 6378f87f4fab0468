package day

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"sync"
	"testing"
	"time"

	"github.com/tidwall/gjson"

	"rekindle/bench"
)

func TestTheIdealCacheComputesEachDistinctPrefixOnce(t *testing.T) {
	var ideal Ideal
	for _, c := range []struct {
		why, model    string
		prompt, reply []int32
		want          int
	}{
		{"a new prompt", "a", []int32{1, 2, 3}, []int32{4, 5}, 3},
		{"the next turn, whose reply's last token was never computed", "a", []int32{1, 2, 3, 4, 5, 6}, []int32{7}, 2},
		{"a fork", "a", []int32{1, 2, 8, 9}, nil, 2},
		{"a repeat", "a", []int32{1, 2, 3}, nil, 1},
		{"another model", "b", []int32{1, 2, 3}, nil, 3},
	} {
		if got := ideal.Computes(c.model, c.prompt, c.reply); got != c.want {
			t.Errorf("%s: %d tokens, not %d", c.why, got, c.want)
		}
	}
}

func TestSubagentsOverlapAndEachRequestHasTheServersOwnReplies(t *testing.T) {
	var bothArrived sync.WaitGroup
	bothArrived.Add(2)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		asked := gjson.GetBytes(body, "messages.0.content").Str
		if asked[0] == 'b' || asked[0] == 'c' {
			bothArrived.Done()
			bothArrived.Wait()
		}
		fmt.Fprintf(w, "data: {\"choices\":[{\"delta\":{\"content\":%q},\"finish_reason\":\"stop\"}]}\n\ndata: [DONE]\n\n", `"`+asked+`"`)
	}))
	defer server.Close()
	var s script
	ask := func(text string) string { return s.add(object{"messages": []object{{"content": text}}}, 1) }
	parent := ask("a")
	ask("d" + ask("b"+parent) + ask("c"+parent))

	player := Player{Client: bench.NewClient(server.URL, "")}
	defer player.Client.Close()
	exchanges, err := player.Play(t.Context(), Part{Turns: []Turn{{Requests: s.requests}}}, "m")
	if err != nil {
		t.Fatal(err)
	}
	if got, want := exchanges[3].Text, `"d"b"a"""c"a"""`; got != want {
		t.Errorf("the last reply is %s, not %s", got, want)
	}
}

func TestSecondsGivesTheSumAndTheNearestRank(t *testing.T) {
	exchanges := make([]Exchange, 40)
	for i := range exchanges {
		exchanges[i].TTFT = time.Duration(40-i) * time.Second
	}
	if sum, p95 := Seconds(exchanges); sum != 820 || p95 != 38 {
		t.Errorf("the sum is %v and the p95 %v", sum, p95)
	}
}
