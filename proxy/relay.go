package proxy

import (
	"bytes"
	"context"
	"io"
	"net/http"
	"slices"
	"strconv"
	"time"

	"rekindle/proxy/internal/pool"
	"rekindle/proxy/stats"
)

// maxHeld bounds an unstreamed reply or one line of a stream. Anything longer passes through unread.
const maxHeld = 64 << 20

func (x *exchange) setHeaders(h http.Header, resp *http.Response) {
	copyHeaders(h, resp.Header)
	h["X-Request-Id"] = []string{x.record.ID}
	h["Server-Timing"] = append(slices.Clip(h["Server-Timing"]), x.serverTiming())
}

// relayWhole holds an unstreamed reply back until it is complete, so that its headers can tell its state.
func (x *exchange) relayWhole(ctx context.Context, resp *http.Response, addedUsage bool) (ending, error) {
	body, err := io.ReadAll(io.LimitReader(resp.Body, maxHeld))
	if err != nil {
		return ending{}, err
	}
	x.lastToken = time.Now()
	switch status := resp.StatusCode; {
	case status == http.StatusOK && len(body) < maxHeld:
		body = x.reader.Whole(body)
	case status == http.StatusOK:
	case addedUsage && status < http.StatusInternalServerError && bytes.Contains(body, []byte("stream_options")):
		x.noUsage = true
		return ending{}, pool.ErrAskAgain
	case !x.noSalt && x.who.tenant != "" && x.request.Salt == "" && status < http.StatusInternalServerError && bytes.Contains(body, []byte("cache_salt")):
		x.noSalt = true
		return ending{}, pool.ErrAskAgain
	case x.refits(ctx, status, body):
		return ending{}, pool.ErrAskAgain
	case x.refusesPrevious(status, body):
		refusal := x.proxy.noPrevious(x.request.PreviousID)
		refusal.Message += " The engine said: " + engineError(status, body).Message
		return ending{}, refusal
	}
	engineBody := body
	if x.translated != nil {
		body = x.translateWhole(resp, body)
	}
	outcome := stats.Failed
	if resp.StatusCode == http.StatusOK {
		outcome = stats.OK
	} else {
		x.explainFailure(engineError(resp.StatusCode, engineBody))
	}
	x.turn.KeepReply(body)
	asEvents := x.translated != nil && x.request.Stream && outcome == stats.OK
	switch {
	case x.keeping == nil || outcome != stats.OK:
	case asEvents:
		x.keepFromEvents(body)
	default:
		x.keep(body)
	}
	return ending{resp.StatusCode, outcome, func() {
		if x.out.stopKeepAlive() && !asEvents {
			_ = x.out.write(x.request.Format.EngineErrorEvent(resp.StatusCode, body)) // a client that has left needs no error
			return
		}
		x.sendWhole(resp, body)
	}}, nil
}

func (x *exchange) sendWhole(resp *http.Response, body []byte) {
	complete := len(body) < maxHeld
	x.out.begin(resp.StatusCode, func(h http.Header) {
		x.setHeaders(h, resp)
		if complete {
			h.Set("Content-Length", strconv.Itoa(len(body)))
		}
	})
	if x.out.write(body) == nil && !complete {
		x.out.copy(resp)
	}
}
