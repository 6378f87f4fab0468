package proxy

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"mime"
	"mime/multipart"
	"net/http"
	"net/textproto"
	"path"
	"strings"

	"github.com/labstack/echo/v4"

	"rekindle/proxy/wire"
)

// hopHeaders describe one connection, or a body that is sent on in another form.
var hopHeaders = map[string]bool{
	"Connection": true, "Keep-Alive": true, "Proxy-Connection": true, "Proxy-Authenticate": true, "Proxy-Authorization": true,
	"Te": true, "Trailer": true, "Transfer-Encoding": true, "Upgrade": true, "Expect": true, "Content-Length": true,
}

func copyHeaders(to, from http.Header) {
	for name, values := range from {
		if !hopHeaders[name] {
			to[name] = values
		}
	}
	for _, listed := range from["Connection"] {
		for name := range strings.SplitSeq(listed, ",") {
			to.Del(textproto.TrimString(name))
		}
	}
}

// upstreamHeaders are the client's, without those that are rekindle's business.
func upstreamHeaders(r *http.Request, who caller) http.Header {
	h := make(http.Header, len(r.Header)+2)
	copyHeaders(h, r.Header)
	for name := range h {
		if strings.HasPrefix(name, "X-Rekindle-") { // plugins trust these
			delete(h, name)
		}
	}
	delete(h, "Content-Encoding")
	delete(h, "Accept-Encoding")
	if who.keyed {
		delete(h, "Authorization")
		delete(h, "X-Api-Key")
		delete(h, "Api-Key")
	}
	return h
}

// send gives a request to an engine, and returns once the reply's headers are in.
func send(ctx context.Context, to *lease, original *http.Request, header http.Header, body []byte) (*http.Response, error) {
	resp, err := to.Client().Forward(ctx, original.Method, original.URL.RequestURI(), header, body)
	if err == nil && turnedAway(resp.StatusCode) && resp.Header.Get("Retry-After") == "" {
		resp.Header.Set("Retry-After", "1")
	}
	return resp, err
}

// errTryAnother is an attempt that sent the client nothing, and that leaves its backend up.
var errTryAnother = errors.New("the engine turned the request away")

// attempt tries a request on one backend. It returns an error only if it has sent the client nothing of a reply.
type attempt func(ctx context.Context, on *lease, isLast func() bool) error

// failOver makes attempts until one gets through, the client leaves or no backend is left.
func (p *Proxy) failOver(ctx context.Context, w want, try attempt) error {
	var cause error
	for {
		r, err := p.pool.acquire(ctx, w)
		if err != nil {
			if refusal, ok := errors.AsType[wire.Error](err); ok && cause != nil && refusal != errOverloaded {
				refusal.Status, refusal.Code = http.StatusBadGateway, "engine_failed"
				refusal.Message = fmt.Sprintf("The engine failed before its reply began: %v. %s", cause, refusal.Message)
				return refusal
			}
			return err
		}
		asked := w // a stall may look at it while w changes
		cause = tryOn(ctx, r, try, func() bool { return !p.pool.hasAnother(asked, r.replica) })
		if cause == nil || ctx.Err() != nil {
			return cause
		}
		if w.failed = append(w.failed, r.replica); !errors.Is(cause, errTryAnother) {
			r.MarkDown(cause)
		}
	}
}

func tryOn(ctx context.Context, r *lease, try attempt, isLast func() bool) error {
	defer r.release()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(r.Stalled(), func() {
		// A server with one thread is silent through a long prefill, so with nowhere else to go the request waits.
		if r.replying.Load() || !isLast() {
			cancel()
		}
	})()
	return try(ctx, r, isLast)
}

// turnedAway reports whether a status speaks of the engine and not of the request, so that another replica may do better.
func turnedAway(status int) bool {
	return status == http.StatusTooManyRequests || status == http.StatusBadGateway || status == http.StatusServiceUnavailable
}

// pass forwards a request that is neither hashed nor timed.
func (p *Proxy) pass(c echo.Context, who caller) error {
	r := c.Request()
	if clean := path.Clean(r.URL.Path); clean != strings.TrimSuffix(r.URL.Path, "/") {
		return echo.ErrNotFound // dot segments would lead out of a wildcard
	}
	body, err := readBody(c.Response(), r, p.opts.MaxBody, new(loans))
	if err != nil {
		return err
	}
	body = p.opts.Stabilise.Apply(r.URL.Path, body)
	model, out := wire.ModelOf(body), newDownstream(c.Response())
	return p.failOver(r.Context(), want{model: cmp.Or(model, formModel(r.Header, body))}, func(ctx context.Context, on *lease, isLast func() bool) error {
		sent := body
		if name := on.engineModel(model); name != model && model != "" {
			sent = wire.WithModel(body, name)
		}
		resp, err := send(ctx, on, r, upstreamHeaders(r, who), sent)
		if err != nil {
			return err
		}
		defer resp.Body.Close()
		if turnedAway(resp.StatusCode) && !isLast() {
			return errTryAnother
		}
		out.copy(resp)
		return nil
	})
}

// formModel reads the model of an upload, such as a transcription's.
func formModel(h http.Header, body []byte) string {
	const maxName = 1 << 10
	kind, params, _ := mime.ParseMediaType(h.Get("Content-Type")) // what is no form names no model
	if kind != "multipart/form-data" {
		return ""
	}
	form := multipart.NewReader(bytes.NewReader(body), params["boundary"])
	for part, err := form.NextPart(); err == nil; part, err = form.NextPart() {
		if part.FormName() == "model" {
			name, _ := io.ReadAll(io.LimitReader(part, maxName)) // the engine refuses a form that is cut short
			return string(name)
		}
	}
	return ""
}
