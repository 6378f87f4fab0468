// Package bench measures a server from outside, as a client over HTTP.
//
// Invariant: a figure is what the client saw, and a state or a token count is
// what the server reported. Neither is ever inferred from the other.
package bench

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"regexp"
	"strings"
	"time"

	openai "github.com/sashabaranov/go-openai"
	"github.com/tidwall/gjson"
	"github.com/tidwall/sjson"

	"rekindle/backend"
	"rekindle/bench/rig"
)

// maxKeepAlives bounds the lines without data in a stream; a long prefill brings many.
const maxKeepAlives = 1 << 20

var (
	// ErrCut is a stream that ended without a finish reason.
	ErrCut = errors.New("the stream was cut before the reply ended")
	// ErrNoToken is a whole reply that is empty, and so has no TTFT.
	ErrNoToken = errors.New("the model ended its reply without a token")
)

// Client times streamed replies. It is safe for concurrent use.
type Client struct {
	// IgnoreEOS asks for MaxTokens tokens even if the model would stop sooner.
	// It is an extension that most local engines know. Set it before first use.
	IgnoreEOS bool

	api    *openai.Client
	server *backend.Client

	// A replay on a running proxy sets these between its requests.
	offDisk, fromStore bool
	sent               func(id string) // is told the X-Request-Id of each request that may be stored; may be nil
}

// Reply is one streamed reply. A count that the server did not give is -1.
type Reply struct {
	ID           string // the X-Request-Id header
	Text         string // content, reasoning and tool calls, in order of arrival
	FinishReason string
	Fingerprint  string // the server's system_fingerprint
	TTFT, Total  time.Duration
	Gaps         []time.Duration // between chunks that carry tokens

	PromptTokens, CachedTokens, CompletionTokens int
}

// NewClient accepts a URL with or without "/v1".
func NewClient(url, apiKey string) *Client {
	c := &Client{server: backend.NewClient(url, apiKey)}
	config := openai.DefaultConfig(apiKey)
	config.BaseURL = c.server.Base() + "/v1"
	config.HTTPClient = doer(c.send)
	config.EmptyMessagesLimit = maxKeepAlives
	c.api = openai.NewClientWithConfig(config)
	return c
}

// Close drops idle connections.
func (c *Client) Close() { c.server.Close() }

type doer func(*http.Request) (*http.Response, error)

func (d doer) Do(req *http.Request) (*http.Response, error) { return d(req) }

// send adds what go-openai's types cannot say: they drop a temperature of 0.
func (c *Client) send(req *http.Request) (*http.Response, error) {
	if req.Method != http.MethodPost {
		return c.server.Do(req)
	}
	body, err := io.ReadAll(req.Body)
	if err == nil && !gjson.GetBytes(body, "temperature").Exists() {
		body, err = sjson.SetBytes(body, "temperature", 0)
	}
	if err == nil && c.IgnoreEOS {
		body, err = sjson.SetBytes(body, "ignore_eos", true)
	}
	if err == nil && c.offDisk {
		body, err = sjson.SetBytes(body, "prompt_cache_retention", "in_memory")
	}
	if err != nil {
		return nil, err
	}
	if c.fromStore {
		req.Header.Set(backend.FromStoreHeader, "1")
	}
	if c.sent != nil && !c.offDisk {
		return c.postForID(req, body)
	}
	return c.post(req, body)
}

// postForID outlasts an interruption until the reply's id has come, without which its KV could not be removed.
// A proxy sends the id with the first token, or with the first keep-alive of a long prefill.
func (c *Client) postForID(req *http.Request, body []byte) (*http.Response, error) {
	const patience = 30 * time.Second
	if err := req.Context().Err(); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(context.WithoutCancel(req.Context()))
	stop := context.AfterFunc(req.Context(), func() { time.AfterFunc(patience, cancel) })
	resp, err := c.post(req.WithContext(ctx), body)
	stop()
	context.AfterFunc(req.Context(), cancel)
	if err == nil {
		c.sent(resp.Header.Get("X-Request-Id"))
	}
	return resp, err
}

// post sends req with another body.
func (c *Client) post(req *http.Request, body []byte) (*http.Response, error) {
	edited, err := http.NewRequestWithContext(req.Context(), req.Method, req.URL.String(), bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	edited.Header = req.Header
	return c.server.Do(edited)
}

// Models lists the ids of the server's models.
func (c *Client) Models(ctx context.Context) ([]string, error) {
	body, err := c.server.Get(ctx, "/v1/models")
	var ids []string
	for _, id := range gjson.GetBytes(body, "data.#.id").Array() {
		ids = append(ids, id.String())
	}
	return ids, err
}

// Stats reads /stats, which only rekindle serves.
func (c *Client) Stats(ctx context.Context) (rig.Stats, error) { return rig.ReadStats(ctx, c.server) }

// Chat streams a chat completion, greedily unless req has a temperature.
func (c *Client) Chat(ctx context.Context, req openai.ChatCompletionRequest) (Reply, error) {
	req.StreamOptions = &openai.StreamOptions{IncludeUsage: true}
	return timeStream(func() (stream, error) { return c.api.CreateChatCompletionStream(ctx, req) })
}

// Complete streams a text completion, greedily unless req has a temperature.
func (c *Client) Complete(ctx context.Context, req openai.CompletionRequest) (Reply, error) {
	req.StreamOptions = &openai.StreamOptions{IncludeUsage: true}
	return timeStream(func() (stream, error) { return c.api.CreateCompletionStream(ctx, req) })
}

type stream interface {
	RecvRaw() ([]byte, error) // the typed chunks have no reasoning field
	Header() http.Header
	Close() error
}

func timeStream(open func() (stream, error)) (Reply, error) {
	reply := Reply{PromptTokens: -1, CachedTokens: -1, CompletionTokens: -1}
	start := time.Now()
	s, err := open()
	if err != nil {
		return reply, err
	}
	defer s.Close()
	reply.ID = s.Header().Get("X-Request-Id")

	var text strings.Builder
	var lastToken time.Duration
	for {
		var raw []byte
		raw, err = s.RecvRaw()
		reply.Total = time.Since(start)
		if err != nil {
			break
		}
		chunk := gjson.ParseBytes(raw)
		if fault := chunk.Get("error"); fault.Type != gjson.Null {
			err = &openai.APIError{Message: fault.String()}
			break
		}
		reply.readEnding(chunk)
		tokens := tokensOf(chunk.Get("choices.0"))
		if tokens == "" {
			continue
		}
		if text.Len() == 0 {
			reply.TTFT = reply.Total
		} else {
			reply.Gaps = append(reply.Gaps, reply.Total-lastToken)
		}
		lastToken = reply.Total
		text.WriteString(tokens)
	}
	reply.Text = text.String()

	switch {
	case !errors.Is(err, io.EOF):
		return reply, fmt.Errorf("%w: %w", ErrCut, err)
	case reply.FinishReason == "":
		return reply, ErrCut
	case reply.Text == "":
		return reply, ErrNoToken
	}
	return reply, nil
}

// readEnding keeps the finish reason, fingerprint and usage, whichever chunk brings them.
func (r *Reply) readEnding(chunk gjson.Result) {
	if reason := chunk.Get("choices.0.finish_reason").String(); reason != "" {
		r.FinishReason = reason
	}
	r.Fingerprint = cmp.Or(chunk.Get("system_fingerprint").Str, r.Fingerprint)
	usage := chunk.Get("usage")
	count := func(into *int, path string) {
		if n := usage.Get(path); n.Type == gjson.Number {
			*into = int(n.Int())
		}
	}
	count(&r.PromptTokens, "prompt_tokens")
	count(&r.CachedTokens, "prompt_tokens_details.cached_tokens")
	count(&r.CompletionTokens, "completion_tokens")
}

// tokensOf is what a chunk's choice generated. A role is no token.
func tokensOf(choice gjson.Result) string {
	delta := choice.Get("delta")
	text := delta.Get("reasoning").String()
	if text == "" { // some servers send both spellings
		text = delta.Get("reasoning_content").String()
	}
	text += delta.Get("content").String() + choice.Get("text").String()
	for _, call := range delta.Get("tool_calls").Array() {
		text += call.Get("function.name").String() + call.Get("function.arguments").String()
	}
	return text
}

var aboutLength = regexp.MustCompile(`(?i)context (size|length|window)|too (long|large)|max(imum)?[ _]\w*[ _]?len|exceeds? .*(context|length|tokens)`)

// TooLong reports whether a server refused a request for its length.
func TooLong(err error) bool {
	var refusal *openai.APIError
	if errors.As(err, &refusal) {
		return refusal.HTTPStatusCode == http.StatusRequestEntityTooLarge ||
			refusal.HTTPStatusCode != http.StatusTooManyRequests && aboutLength.MatchString(refusal.Message)
	}
	var other *openai.RequestError
	return errors.As(err, &other) &&
		(other.HTTPStatusCode == http.StatusRequestEntityTooLarge || aboutLength.Match(other.Body))
}

// refusalText is the server's own words, on one line.
func refusalText(err error) string {
	text := err.Error()
	if refusal, ok := errors.AsType[*openai.APIError](err); ok {
		text = refusal.Message
	}
	return strings.Join(strings.Fields(text), " ")
}
