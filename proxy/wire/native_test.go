package wire

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"rekindle/cache"
)

func TestKeystrokesShareAllBeforeTheCursorsLine(t *testing.T) {
	file, above := strings.Repeat("x", 2500), strings.Repeat("y", 300)
	keystroke := func(typed string, at int) []cache.PrefixHash {
		return cutsOf(t, Infill, fmt.Sprintf(`{"prompt":%q,"input_suffix":"}","input_prefix":%q,"input_extra":[{"text":%q,"time":%d,"filename":"a.c"}]}`, typed, above, file, at))
	}
	a, b := keystroke("f", 1), keystroke("fo", 2)
	if shared, want := cache.PrefixBytes(a[:cache.SharedHashes(a, b)]), len("a.c"+file+above); shared != want {
		t.Errorf("%d bytes are shared, want %d", shared, want)
	}
}

func TestDifferentNativePromptsHashDifferently(t *testing.T) {
	wantDistinctHashes(t, Completion,
		`{"prompt":"12"}`, `{"prompt":[12]}`, `{"prompt":["12"]}`, `{"prompt":[1,2]}`, `{"prompt":[1,"2"]}`, `{"prompt":["1","2"]}`,
		`{"prompt":[[1],[2]]}`, `{"prompt":[[1,2]]}`, `{"prompt":[[1],2]}`, `{"prompt":"12","lora":[{"id":0,"scale":1}]}`,
		`{"prompt":{"prompt_string":"12"}}`, `{"prompt":{"prompt_string":"13"}}`,
		`{"prompt":{"prompt_string":"12","multimodal_data":["AA"]}}`, `{"prompt":{"prompt_string":"12","multimodal_data":["AB"]}}`,
		`{"prompt":[{"prompt_string":"12","multimodal_data":["AA"]}]}`)
	wantDistinctHashes(t, Infill,
		`{"input_prefix":"ab"}`, `{"input_suffix":"ab"}`, `{"prompt":"ab"}`, `{"input_prefix":"a","prompt":"b"}`, `{"input_prefix":[1,2]}`,
		`{"input_extra":[{"text":"ab"}]}`, `{"input_extra":[{"filename":"ab"}]}`, `{"input_extra":[{"text":"a"},{"text":"b"}]}`)
}

func TestAGrowingListOfTokensKeepsItsEarlierHashes(t *testing.T) {
	tokens := strings.Repeat("1000,", 600)
	a, b := cutsOf(t, Completion, `{"prompt":[`+tokens+`1]}`), cutsOf(t, Completion, `{"prompt":[`+tokens+`1,2]}`)
	if shared := cache.SharedHashes(a, b); shared != 2 {
		t.Errorf("%d hashes are shared", shared)
	}
}

func nativeResult(index, cached, computed int, ms float64) string {
	return fmt.Sprintf(`{"index":%d,"content":"","stop":true,"tokens_predicted":3,"tokens_evaluated":1000,"tokens_cached":1002,`+
		`"timings":{"cache_n":%d,"prompt_n":%d,"prompt_ms":%g,"predicted_n":3}}`, index, cached, computed, ms)
}

// nativeReader has had 400 tokens prefilled, in 200 ms.
func nativeReader(t *testing.T, request string) (*Reader, *Request) {
	parsed, err := Completion.Parse([]byte(request), "")
	if err != nil {
		t.Fatal(err)
	}
	r := Completion.NewReader(false, 400)
	r.AddPrefillTime(200 * time.Millisecond)
	r.Expect(parsed)
	return &r, parsed
}

func TestAWholeNativeReplyIsCountedWithoutWhatWasPrefilledForIt(t *testing.T) {
	const asOpenAI = `{"choices":[],"usage":{"prompt_tokens":1000,"completion_tokens":3,"prompt_tokens_details":{"cached_tokens":%d}}}`
	for name, c := range map[string]struct {
		reply, shown string
		counts       [3]int
	}{
		"one": {nativeResult(0, 900, 100, 50), nativeResult(0, 500, 500, 250), [3]int{1000, 500, 3}},
		"a list": {
			"[" + nativeResult(0, 900, 100, 50) + "," + nativeResult(1, 700, 300, 9) + "]",
			"[" + nativeResult(0, 500, 500, 250) + "," + nativeResult(1, 700, 300, 9) + "]", [3]int{2000, 1200, 6},
		},
		"another server's": {fmt.Sprintf(asOpenAI, 900), fmt.Sprintf(asOpenAI, 500), [3]int{1000, 500, 3}},
		"no counts":        {`{"content":"a"}`, `{"content":"a"}`, [3]int{-1, -1, -1}},
	} {
		r, _ := nativeReader(t, `{"prompt":"a"}`)
		shown := string(r.Whole([]byte(c.reply)))
		if counts := [3]int{r.PromptTokens, r.CachedTokens, r.CompletionTokens}; shown != c.shown || counts != c.counts {
			t.Errorf("%s: the counts are %v, and the client gets %s", name, counts, shown)
		}
	}
}

func TestANativeStreamEndsWithItsLastResult(t *testing.T) {
	const progress, token = `{"index":0,"content":"","stop":false,"prompt_progress":{"total":9}}`, `{"index":0,"content":"a","stop":false}`
	first, second := nativeResult(0, 900, 100, 50), nativeResult(1, 0, 1000, 50)
	for request, want := range map[string][]Event{
		`{"prompt":["a",1]}`:        {Other, Token, Last},
		`{"prompt":["a",[1]]}`:      {Other, Token, Other, Last},
		`{"prompt":"a","n_cmpl":2}`: {Other, Token, Other, Last},
	} {
		r, _ := nativeReader(t, request)
		var got []Event
		for _, data := range []string{progress, token, first, second}[:len(want)] {
			_, event := r.Line(nil, []byte("data: "+data+"\n"))
			got = append(got, event)
		}
		if !slices.Equal(got, want) || !r.Finished || r.CachedTokens != 500 || r.PromptTokens != 1000*(len(want)-2) {
			t.Errorf("%s: the events are %v, and the reply %+v", request, got, r.Reply)
		}
	}
}

func TestCountsThatResponseFieldsLeaveOutAreAskedForAndHidden(t *testing.T) {
	r, request := nativeReader(t, `{"prompt":"a","response_fields":["content","timings/prompt_n","tokens_predicted"]}`)
	if sent := string(request.AskCounts(request.Body)); !strings.HasSuffix(sent, `"tokens_predicted","stop","tokens_evaluated","timings"]}`) {
		t.Errorf("the engine gets %s", sent)
	}
	shown := r.Whole([]byte(`{"content":"b","timings/prompt_n":100,"tokens_predicted":3,"stop":true,"tokens_evaluated":1000,"timings":{"cache_n":900,"prompt_n":100}}`))
	if string(shown) != `{"content":"b","timings/prompt_n":500,"tokens_predicted":3}` || r.CachedTokens != 500 || r.PromptTokens != 1000 {
		t.Errorf("the client gets %s, and the reply is %+v", shown, r.Reply)
	}
}

func TestNativeErrorsAreReadAndWrittenInTheEnginesShape(t *testing.T) {
	const event = `data: {"error":{"code":503,"message":"gone","type":"server_error"}}` + "\n\n"
	if got := Infill.ErrorEvent(Error{Status: http.StatusServiceUnavailable, Code: "c", Message: "gone"}); string(got) != event {
		t.Errorf("got %s", got)
	}
	r := Infill.NewReader(false, 0)
	if r.Line(nil, []byte(event)); !r.Failed {
		t.Error("the error went unnoticed")
	}
}
