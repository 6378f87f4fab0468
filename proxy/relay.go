package proxy

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strconv"
	"time"

	"github.com/tidwall/gjson"

	"rekindle/proxy/stats"
	"rekindle/proxy/wire"
)

// maxHeld bounds an unstreamed reply or one line of a stream. Anything longer passes through unread.
const maxHeld = 64 << 20

func (x *exchange) setHeaders(h http.Header, resp *http.Response) {
	copyHeaders(h, resp.Header)
	h["X-Request-Id"] = []string{x.record.ID}
	h["Server-Timing"] = append(slices.Clip(h["Server-Timing"]), x.serverTiming())
}

// relayWhole holds an unstreamed reply back until it is complete, so that its headers can tell its state.
func (x *exchange) relayWhole(resp *http.Response, addedUsage bool) error {
	body, err := io.ReadAll(io.LimitReader(resp.Body, maxHeld))
	if err != nil {
		return err
	}
	outcome := stats.Failed
	switch status := resp.StatusCode; {
	case status == http.StatusOK:
		if outcome = stats.OK; len(body) < maxHeld {
			body = x.reader.Whole(body)
		}
	case addedUsage && status < http.StatusInternalServerError && bytes.Contains(body, []byte("stream_options")):
		x.noUsage = true
		return errAskAgain
	case x.refusesPrevious(status, body):
		refusal := x.proxy.noPrevious(x.request.PreviousID)
		refusal.Message += " The engine said: " + engineError(status, body).Message
		return refusal
	}
	if x.translated != nil {
		body = x.translateWhole(resp, body)
		if resp.StatusCode != http.StatusOK {
			outcome = stats.Failed
		}
	}
	asEvents := x.translated != nil && x.request.Stream && outcome == stats.OK
	switch {
	case x.keeping == nil || outcome != stats.OK:
	case asEvents:
		x.keepFromEvents(body)
	default:
		x.keep(body)
	}
	x.finish(resp.StatusCode, outcome)
	if x.out.stopKeepAlive() && !asEvents {
		message := cmp.Or(gjson.GetBytes(body, "error.message").Str, fmt.Sprintf("The engine answered %d with no stream.", resp.StatusCode))
		_ = x.out.write(x.request.Format.ErrorEvent(wire.Error{Status: resp.StatusCode, Code: "engine_error", Message: message})) // if the client is still there
		return nil
	}
	x.out.begin(resp.StatusCode, func(h http.Header) {
		if x.setHeaders(h, resp); len(body) < maxHeld {
			h.Set("Content-Length", strconv.Itoa(len(body)))
		}
	})
	if x.out.write(body) == nil && len(body) >= maxHeld {
		x.out.copy(resp)
	}
	return nil
}

// relayStream sends each line on as soon as it is whole. The status goes out
// with the first, so an engine that dies during prefill can still be replaced.
func (x *exchange) relayStream(resp *http.Response) error {
	in, out := relayBuffers.Get().(*[]byte), relayBuffers.Get().(*[]byte)
	defer relayBuffers.Put(in)
	defer relayBuffers.Put(out)
	lines := lineSplitter{r: resp.Body, buffer: (*in)[:0]}
	var unread []byte
	for begun := false; ; {
		var err error
		if len(unread) == 0 {
			unread, err = lines.next()
			x.lease.heard()
		}
		// Without framing, a closed connection is all there is to tell an end from a crash.
		unframed := resp.ContentLength < 0 && resp.TransferEncoding == nil && resp.ProtoMajor == 1
		ended := errors.Is(err, io.EOF) && (!unframed || x.reader.Finished || x.reader.Failed)
		if !begun && err != nil && !ended {
			return err
		}
		shown, read, last := x.readLines((*out)[:0], unread)
		unread = unread[read:]
		if x.translated != nil {
			shown = x.translateLines(shown, err != nil, ended)
			ended = err != nil // its last event says how
		}
		if x.keeping != nil {
			x.keepFromEvents(shown)
		}
		if last || err != nil {
			x.finish(resp.StatusCode, x.streamOutcome())
		}
		if !begun {
			begun = true
			x.out.begin(resp.StatusCode, func(h http.Header) {
				x.setHeaders(h, resp)
				setStreamHeaders(h)
			})
		}
		if len(shown) > 0 && x.out.write(shown) != nil {
			x.finish(resp.StatusCode, stats.Cancelled)
			panic(http.ErrAbortHandler)
		}
		switch {
		case ended:
			x.out.stopKeepAlive()
			x.out.w.Header().Set(http.TrailerPrefix+"Server-Timing", x.serverTiming())
			return nil
		case err != nil:
			panic(http.ErrAbortHandler)
		case x.chunks > 0:
			x.releasePrompt()
		}
	}
}

// readLines times the lines, and appends what the client is to get to out. It stops
// after the first token's event, which is not to wait for the work that follows it.
func (x *exchange) readLines(out, lines []byte) (_ []byte, read int, last bool) {
	now, awaited := time.Now(), x.chunks == 0
	for line := range bytes.Lines(lines) {
		var event wire.Event
		switch out, event = x.reader.Line(out, line); event {
		case wire.Token:
			if x.chunks++; x.chunks == 1 && x.turn != nil {
				x.firstToken = now
				x.turn.Responding()
				x.lease.ticket.FirstToken(now)
				x.out.stopKeepAlive()
			}
			x.lastToken = now
		case wire.Last:
			last = true
		case wire.Other:
		}
		if read += len(line); awaited && x.chunks > 0 && len(line) <= len("\r\n") {
			break
		}
	}
	return out, read, last
}

func (x *exchange) streamOutcome() stats.Outcome {
	switch {
	case x.reader.Failed:
		return stats.Failed
	case x.reader.Finished:
		return stats.OK
	case x.original.Context().Err() != nil:
		return stats.Cancelled
	}
	return stats.Failed
}

// lineSplitter reads a stream in runs of whole lines.
type lineSplitter struct {
	r      io.Reader
	buffer []byte
	taken  int
	err    error
}

// next waits for at least one line. The last, unfinished one comes by itself,
// and then the error. The result is valid until the next call.
func (s *lineSplitter) next() ([]byte, error) {
	s.buffer, s.taken = s.buffer[:copy(s.buffer, s.buffer[s.taken:])], 0
	for s.err == nil && len(s.buffer) < maxHeld {
		s.buffer = slices.Grow(s.buffer, 1<<10)
		held := len(s.buffer)
		var n int
		n, s.err = s.r.Read(s.buffer[held:cap(s.buffer)])
		s.buffer = s.buffer[:held+n]
		if end := bytes.LastIndexByte(s.buffer[held:], '\n'); end >= 0 {
			s.taken = held + end + 1
			return s.buffer[:s.taken], nil
		}
	}
	if s.taken = len(s.buffer); s.taken > 0 {
		return s.buffer, nil
	}
	return nil, s.err
}
