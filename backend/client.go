package backend

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/url"
	"strings"
	"sync/atomic"
	"time"

	"github.com/tidwall/gjson"
)

// These bound the replies to rekindle's own calls. The largest is a long prompt's token ids.
const (
	maxControlReply = 256 << 20
	maxSentReply    = 1 << 20
)

// Engines close idle connections after 5 s, and a request that races the close is lost.
const idleTimeout = 3 * time.Second

// An engine may close a connection just as it is used again, unannounced. So a request
// that a used connection loses this soon, before any reply, is sent once more.
const closeRace = time.Second

const maxReplyHead = 1 << 20

// Client talks to one engine.
type Client struct {
	base, name string
	apiKey     string
	user       *url.Userinfo
	transport  *http.Transport
}

// NewClient accepts a URL with or without the "/v1" that SDK base URLs end in.
func NewClient(rawURL, apiKey string) *Client {
	base := baseOf(rawURL)
	c := &Client{base: base, name: Config{URL: rawURL}.Address(), apiKey: apiKey, transport: &http.Transport{
		DialContext:            dial,
		TLSHandshakeTimeout:    10 * time.Second,
		MaxIdleConnsPerHost:    256,
		IdleConnTimeout:        idleTimeout,
		DisableCompression:     true,
		MaxResponseHeaderBytes: maxReplyHead,
	}}
	if u, err := url.Parse(base); err == nil {
		c.user = u.User
	}
	return c
}

func dial(ctx context.Context, network, address string) (net.Conn, error) {
	conn, err := (&net.Dialer{Timeout: 3 * time.Second}).DialContext(ctx, network, address)
	if err != nil {
		return nil, err
	}
	return hearingConn{conn}, nil
}

// hearingConn leaves a broken connection for its reader to find. An engine may refuse a long request and hang up
// without reading it, and the transport would then report the failed write in place of the refusal.
type hearingConn struct{ net.Conn }

func (c hearingConn) Write(p []byte) (int, error) {
	_, _ = c.Conn.Write(p) // the next read fails too, after any reply
	return len(p), nil
}

func baseOf(rawURL string) string { return strings.TrimSuffix(strings.TrimRight(rawURL, "/"), "/v1") }

// Name identifies the backend in logs and figures. It is its Address, unless it is a guest or Distinguish has added to it.
func (c Config) Name() string { return cmp.Or(c.Guest, c.Address()+c.suffix) }

// Address is the backend's URL without "/v1" and without any password.
func (c Config) Address() string {
	if u, err := url.Parse(baseOf(c.URL)); err == nil {
		return u.Redacted()
	}
	return baseOf(c.URL)
}

// Base is the engine's URL, without "/v1".
func (c *Client) Base() string { return c.base }

// Name is the Address of the engine's Config.
func (c *Client) Name() string { return c.name }

// Forward sends a client's request on, and returns once the reply's headers are in.
// target is an escaped path and query. Closing the reply's body ends the request.
func (c *Client) Forward(ctx context.Context, method, target string, header http.Header, body []byte) (*http.Response, error) {
	req, err := http.NewRequestWithContext(ctx, method, c.base+target, nil)
	if err != nil {
		return nil, err
	}
	req.Header, req.ContentLength = header, int64(len(body))
	req.GetBody = func() (io.ReadCloser, error) {
		if len(body) == 0 {
			return http.NoBody, nil
		}
		return io.NopCloser(&onceReader{body}), nil
	}
	req.Body, _ = req.GetBody() // it cannot fail
	// The transport keeps req for as long as the reply streams, which must not keep the prompt in memory.
	defer func() { body = nil }()
	return c.Do(req)
}

// onceReader lets go of its bytes when they have been read.
type onceReader struct{ unread []byte }

func (r *onceReader) Read(p []byte) (int, error) {
	n := copy(p, r.unread)
	if r.unread = r.unread[n:]; len(r.unread) == 0 {
		r.unread = nil
		return n, io.EOF
	}
	return n, nil
}

// Do sends a request as it is, adding only the engine's key.
func (c *Client) Do(req *http.Request) (*http.Response, error) {
	c.authorize(req.Header)
	var unanswered atomic.Bool
	sent := time.Now()
	resp, err := c.transport.RoundTrip(req.WithContext(httptrace.WithClientTrace(req.Context(), &httptrace.ClientTrace{
		GotConn:              func(conn httptrace.GotConnInfo) { unanswered.Store(conn.Reused) },
		GotFirstResponseByte: func() { unanswered.Store(false) },
	})))
	if err == nil || !unanswered.Load() || time.Since(sent) > closeRace || req.GetBody == nil || req.Context().Err() != nil {
		return resp, err
	}
	c.transport.CloseIdleConnections()
	again := req.Clone(req.Context())
	if again.Body, err = req.GetBody(); err != nil {
		return nil, err
	}
	return c.transport.RoundTrip(again)
}

func (c *Client) authorize(header http.Header) {
	if c.apiKey != "" {
		header.Set("Authorization", "Bearer "+c.apiKey)
		header.Del("X-Api-Key")
	} else if c.user != nil {
		password, _ := c.user.Password()
		(&http.Request{Header: header}).SetBasicAuth(c.user.Username(), password)
	}
}

// Connects checks that the engine's port is open, and sends nothing.
func (c *Client) Connects(ctx context.Context) error {
	u, err := url.Parse(c.base)
	if err != nil {
		return err
	}
	conn, err := dial(ctx, "tcp", net.JoinHostPort(u.Hostname(), cmp.Or(u.Port(), u.Scheme)))
	if err != nil {
		return err
	}
	return conn.Close()
}

// Close drops idle connections.
func (c *Client) Close() { c.transport.CloseIdleConnections() }

// StatusError is an engine's refusal.
type StatusError struct {
	Path    string
	Status  int
	Message string
	// MayQuote means that the call had a prompt's text, which Message may quote. Error then leaves Message out,
	// because errors are logged, and shown to other tenants.
	MayQuote bool
}

func (e *StatusError) Error() string {
	if e.MayQuote {
		return fmt.Sprintf("%s answered %d", e.Path, e.Status)
	}
	return strings.TrimSpace(fmt.Sprintf("%s answered %d %s", e.Path, e.Status, e.Message))
}

// WhyKeyRefused says what to do if err is an engine's refusal of the client's key, and is "" otherwise.
func (c *Client) WhyKeyRefused(err error) string {
	refusal, ok := errors.AsType[*StatusError](err)
	switch {
	case !ok || refusal.Status != http.StatusUnauthorized && refusal.Status != http.StatusForbidden:
		return ""
	case c.apiKey != "":
		return "the engine refuses the backend's api_key; set api_key to the key that the engine was started with"
	}
	return "the engine asks for a key, without which rekindle cannot reach its KV; set api_key in the [[backend]] to the engine's key"
}

// Unredacted is err's text with the engine's whole message. It is for calls whose prompts rekindle made up.
func Unredacted(err error) string {
	if refusal, ok := errors.AsType[*StatusError](err); ok && refusal.MayQuote && refusal.Message != "" {
		return err.Error() + ": " + refusal.Message
	}
	return err.Error()
}

// hasText reports whether a call's body has any field but those that name a model or a file, or hold no string.
func hasText(body []byte) (found bool) {
	gjson.ParseBytes(body).ForEach(func(key, value gjson.Result) bool {
		found = key.Str != "model" && key.Str != "filename" && strings.Contains(value.Raw, `"`)
		return !found
	})
	return found
}

// Get returns the body of a 200 reply.
func (c *Client) Get(ctx context.Context, path string) ([]byte, error) {
	return c.call(ctx, http.MethodGet, &Request{Path: path}, maxControlReply)
}

// Post sends body as JSON ([]byte as it is) and returns the body of a 200 reply.
func (c *Client) Post(ctx context.Context, path string, body any) ([]byte, error) {
	raw, ok := body.([]byte)
	if !ok {
		var err error
		if raw, err = json.Marshal(body); err != nil {
			return nil, err
		}
	}
	return c.call(ctx, http.MethodPost, &Request{Path: path, Body: raw}, maxControlReply)
}

// Send is Post for a request that has headers, and a short reply.
func (c *Client) Send(ctx context.Context, req *Request) ([]byte, error) {
	return c.call(ctx, http.MethodPost, req, maxSentReply)
}

func (c *Client) call(ctx context.Context, method string, call *Request, maxReply int64) ([]byte, error) {
	req, err := http.NewRequestWithContext(ctx, method, c.base+call.Path, bytes.NewReader(call.Body))
	if err != nil {
		return nil, err
	}
	if maps.Copy(req.Header, call.Header); call.Body != nil {
		req.Header.Set("Content-Type", "application/json")
	}
	resp, err := c.Do(req)
	if err != nil {
		return nil, err
	}
	defer resp.Body.Close()
	reply, err := io.ReadAll(io.LimitReader(resp.Body, maxReply))
	if err == nil && resp.StatusCode != http.StatusOK {
		return nil, &StatusError{call.Path, resp.StatusCode, gjson.GetBytes(reply, "error.message").String(), hasText(call.Body)}
	}
	return reply, err
}
