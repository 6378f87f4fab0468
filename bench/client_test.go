package bench

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	openai "github.com/sashabaranov/go-openai"
	"github.com/tidwall/gjson"
)

const (
	roleChunk = `{"choices":[{"delta":{"role":"assistant","content":null}}]}`
	textChunk = `{"choices":[{"delta":{"content":"hi"}}]}`
	endChunk  = `{"choices":[{"delta":{},"finish_reason":"stop"}]}`
)

func serve(t *testing.T, handler http.HandlerFunc) *Client {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	return NewClient(server.URL+"/v1/", "")
}

func send(w http.ResponseWriter, chunks ...string) {
	for _, chunk := range chunks {
		fmt.Fprintf(w, "data: %s\n\n", chunk)
		w.(http.Flusher).Flush()
	}
}

func replyTo(t *testing.T, chunks ...string) (Reply, error) {
	client := serve(t, func(w http.ResponseWriter, _ *http.Request) { send(w, chunks...) })
	return client.Chat(t.Context(), Question("m", "q", 4))
}

func TestTTFTRunsPastTheRoleAndKeepAlivesToAnyKindOfToken(t *testing.T) {
	const pause = 30 * time.Millisecond
	for _, delta := range []string{
		`{"content":"hi"}`, `{"reasoning":"hi"}`, `{"reasoning_content":"hi"}`, `{"reasoning":"hi","reasoning_content":"hi"}`,
		`{"tool_calls":[{"function":{"name":"h","arguments":"i"}}]}`,
	} {
		client := serve(t, func(w http.ResponseWriter, _ *http.Request) {
			fmt.Fprint(w, strings.Repeat(": keepalive\n\n", 1000))
			send(w, roleChunk)
			time.Sleep(pause)
			send(w, `{"choices":[{"delta":`+delta+`}]}`, textChunk, endChunk, "[DONE]")
		})
		reply, err := client.Chat(t.Context(), Question("m", "q", 4))
		if err != nil || reply.TTFT < pause || reply.Text != "hihi" || len(reply.Gaps) != 1 {
			t.Errorf("%s: %+v, %v", delta, reply, err)
		}
	}
}

func TestBrokenAndEmptyStreamsAreErrors(t *testing.T) {
	for _, c := range []struct {
		chunks []string
		want   error
	}{
		{[]string{roleChunk, textChunk}, ErrCut},
		{[]string{textChunk, "[DONE]"}, ErrCut},
		{[]string{textChunk, `{"error":{"message":"out of memory"}}`, "[DONE]"}, ErrCut},
		{[]string{textChunk, `{"id":"1", "error":"out of memory"}`, endChunk}, ErrCut},
		{[]string{roleChunk, endChunk, "[DONE]"}, ErrNoToken},
	} {
		if _, err := replyTo(t, c.chunks...); !errors.Is(err, c.want) {
			t.Errorf("%v: got %v, want %v", c.chunks, err, c.want)
		}
	}
}

func TestUnreportedCountIsNotZero(t *testing.T) {
	for details, want := range map[string]int{`null`: -1, `{"cached_tokens":0}`: 0, `{"cached_tokens":5}`: 5} {
		reply, err := replyTo(t, textChunk, endChunk, `{"choices":[],"usage":{"prompt_tokens":9,"prompt_tokens_details":`+details+`}}`)
		if err != nil || reply.PromptTokens != 9 || reply.CachedTokens != want || reply.CompletionTokens != -1 {
			t.Errorf("%s: %+v, %v", details, reply, err)
		}
	}
}

func TestRequestsAreGreedyUnlessTheySayOtherwise(t *testing.T) {
	client := serve(t, func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		echo := gjson.GetBytes(body, "[temperature,stream_options.include_usage]").Raw
		send(w, `{"choices":[{"text":"`+echo+`","finish_reason":"length"}]}`)
	})
	for temperature, want := range map[float32]string{0: "[0,true]", 0.5: "[0.5,true]"} {
		reply, err := client.Complete(t.Context(), openai.CompletionRequest{Model: "m", Prompt: "q", Temperature: temperature})
		if err != nil || reply.Text != want {
			t.Errorf("sent %s, want %s (%v)", reply.Text, want, err)
		}
	}
}

func TestOnlyARefusalForLengthIsTooLong(t *testing.T) {
	for _, c := range []struct {
		status int
		body   string
		want   bool
	}{
		{400, `{"error":{"message":"request (9000 tokens) exceeds the available context size (8192 tokens)"}}`, true},
		{400, `{"object":"error","message":"This model's maximum context length is 2048 tokens."}`, true},
		{500, `{"error":{"message":"Context size has been exceeded."}}`, true},
		{413, `<html>`, true},
		{400, `{"error":{"message":"unknown field"}}`, false},
		{429, `{"error":{"message":"exceeds your limit of tokens"}}`, false},
		{504, `{"error":{"message":"context deadline exceeded"}}`, false},
	} {
		client := serve(t, func(w http.ResponseWriter, _ *http.Request) { http.Error(w, c.body, c.status) })
		if _, err := client.Chat(t.Context(), Question("m", "q", 4)); TooLong(err) != c.want {
			t.Errorf("TooLong(%v) is not %t", err, c.want)
		}
	}
}
