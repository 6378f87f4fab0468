package wire

import (
	"bytes"
	"testing"
	"time"
)

func TestOnlyContentReasoningAndToolCallsAreTokens(t *testing.T) {
	for _, c := range []struct {
		format *Format
		data   string
		want   Event
	}{
		{Chat, `{"choices":[{"delta":{"role":"assistant","content":null,"tool_calls":[]}}]}`, Other},
		{Chat, `{"choices":[{"delta":{"content":"","reasoning":"a"}}]}`, Token},
		{Chat, `{"choices":[{"delta":{"reasoning_content":"a"}}]}`, Token},
		{Chat, `{"choices":[{"delta":{"tool_calls":[{"index":0}]}}]}`, Token},
		{Chat, `[DONE]`, Last},
		{Completions, `{"choices":[{"text":""}]}`, Other},
		{Completions, `{"choices":[{"text":"\n"}]}`, Token},
		{Responses, `{"type":"response.output_item.added","item":{"type":"message"}}`, Other},
		{Responses, `{"type":"response.output_item.added","item":{"type":"function_call"}}`, Token},
		{Responses, `{"type":"response.reasoning_text.delta","delta":"a"}`, Token},
		{Responses, `{"type":"response.completed"}`, Last},
		{Messages, `{"type":"content_block_start","content_block":{"type":"text"}}`, Other},
		{Messages, `{"type":"content_block_start","content_block":{"type":"tool_use"}}`, Token},
		{Messages, `{"type":"content_block_delta","delta":{"thinking":"a"}}`, Token},
		{Messages, `{"type":"message_stop"}`, Last},
	} {
		r := c.format.NewReader(false, 0)
		if _, got := r.Line(nil, []byte("data:"+c.data+"\r\n")); got != c.want {
			t.Errorf("%s %s is event %d, want %d", c.format.Path, c.data, got, c.want)
		}
	}
}

func TestCountsAreReadFromEachAPIAndMissingOnesStayUnknown(t *testing.T) {
	for _, c := range []struct {
		format *Format
		events []string
		want   [3]int
	}{
		{Chat, []string{`{"usage":{"prompt_tokens":9,"completion_tokens":1,"prompt_tokens_details":null}}`}, [3]int{9, -1, 1}},
		{Chat, []string{`{"timings":{"cache_n":7,"prompt_n":2,"predicted_n":1}}`}, [3]int{9, 7, 1}},
		{Chat, []string{`{"choices":[{"delta":{"content":"\"usage\""}}]}`}, [3]int{-1, -1, -1}},
		{Responses, []string{`{"response":{"usage":{"input_tokens":9,"output_tokens":1,"input_tokens_details":{"cached_tokens":7}}}}`}, [3]int{9, 7, 1}},
		{Messages, []string{`{"message":{"usage":{"input_tokens":2,"cache_read_input_tokens":7}}}`, `{"usage":{"output_tokens":1}}`}, [3]int{9, 7, 1}},
		{Messages, []string{`{"message":{"usage":{"input_tokens":9}}}`, `{"usage":{"input_tokens":2,"cache_read_input_tokens":7,"output_tokens":1}}`}, [3]int{9, 7, 1}},
	} {
		r := c.format.NewReader(false, 0)
		for _, event := range c.events {
			r.Line(nil, []byte("data: "+event+"\n"))
		}
		if got := [3]int{r.PromptTokens, r.CachedTokens, r.CompletionTokens}; got != c.want {
			t.Errorf("%s gives %v, want %v", c.events, got, c.want)
		}
	}
}

func TestTokensComputedForThisRequestAreNotReportedAsCached(t *testing.T) {
	r := Messages.NewReader(false, 5)
	got := string(r.Whole([]byte(`{"usage":{"cache_read_input_tokens":7,"input_tokens":2}}`)))
	if got != `{"usage":{"cache_read_input_tokens":2,"input_tokens":7}}` || r.PromptTokens != 9 || r.CachedTokens != 2 {
		t.Errorf("got %s and %+v", got, r.Reply)
	}
}

func FuzzAStreamThatNeedsNoEditPassesByteForByte(f *testing.F) {
	f.Add([]byte("event: x\r\ndata:  {\"usage\":{\"prompt_tokens\":1},\"timings\":{\"cache_n\":1}} \r\n\r\ndata: [DONE]"))
	f.Fuzz(func(t *testing.T, stream []byte) {
		for _, format := range Formats {
			plain, editing := format.NewReader(false, 0), format.NewReader(true, 3)
			var got []byte
			for line := range bytes.Lines(stream) {
				got, _ = plain.Line(got, line)
				editing.Line(nil, line)
			}
			if !bytes.Equal(got, stream) {
				t.Fatalf("%s turned it into %q", format.Path, got)
			}
		}
	})
}

func TestAReplyIsWholeOnlyOnceEveryChoiceHasFinished(t *testing.T) {
	r := Chat.NewReader(false, 0)
	for i, choice := range []string{`"index":1,"delta":{}`, `"finish_reason":"stop","index":0`, `"index":1,"finish_reason":"stop"`} {
		if r.Line(nil, []byte(`data: {"choices":[{`+choice+"}]}\n")); r.Finished != (i == 2) {
			t.Errorf("after %s, Finished is %v", choice, r.Finished)
		}
	}
}

func TestAnUnstreamedReplyTellsItsPrefillTime(t *testing.T) {
	for ms, want := range map[string]time.Duration{"1.5": 1500 * time.Microsecond, "-1": 0, "1e300": 0, `"5"`: 0} {
		r := Chat.NewReader(false, 0)
		if r.Whole([]byte(`{"timings":{"cache_n":0,"prompt_n":9,"prompt_ms":` + ms + `}}`)); r.Prefill != want {
			t.Errorf("%s gave %v", ms, r.Prefill)
		}
	}
}
