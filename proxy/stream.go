package proxy

import (
	"bytes"
	"errors"
	"io"
	"net/http"
	"time"

	"rekindle/proxy/stats"
	"rekindle/proxy/wire"
)

// stream is an engine's event stream on its way to the client.
type stream struct {
	*exchange
	resp    *http.Response
	lines   lineSplitter
	in, buf *[]byte

	unread []byte // whole lines that have come from the engine
	shown  []byte // what the client is to get next
	err    error  // that ended the engine's stream; io.EOF too
	whole  bool   // it ended in good order
	last   bool   // shown holds the reply's last event
	begun  bool   // the status has gone out
}

// relayStream sends each line on as soon as it is whole, but for the reply's end. The status
// goes out with the first line, so an engine that dies during prefill can still be replaced.
func (x *exchange) relayStream(resp *http.Response) (ending, error) {
	s := &stream{exchange: x, resp: resp, in: relayBuffers.Get().(*[]byte), buf: relayBuffers.Get().(*[]byte)}
	s.lines = lineSplitter{r: resp.Body, buffer: (*s.in)[:0]}
	for {
		if err := s.read(); err != nil {
			return ending{}, err
		}
		if s.last || s.err != nil {
			outcome := x.streamOutcome()
			if outcome == stats.Failed {
				x.explainBrokenStream()
			}
			return ending{resp.StatusCode, outcome, s.sendRest}, nil
		}
		if s.send() != nil {
			return ending{resp.StatusCode, stats.Cancelled, breakConnection}, nil
		}
		if x.chunks > 0 && x.outline == nil {
			x.advance(stats.Answering)
			x.releasePrompt()
		}
	}
}

// read prepares the next lines for the client. It fails only if the stream breaks before its first.
func (s *stream) read() error {
	if len(s.unread) == 0 {
		s.unread, s.err = s.lines.next()
	}
	// Without framing, a closed connection is all there is to tell an end from a crash.
	unframed := s.resp.ContentLength < 0 && s.resp.TransferEncoding == nil && s.resp.ProtoMajor == 1
	s.whole = errors.Is(s.err, io.EOF) && (!unframed || s.reader.Finished || s.reader.Failed)
	if !s.begun && s.err != nil && !s.whole {
		return s.err
	}
	s.timeLines()
	s.lease.Heard(s.chunks > 0)
	if s.translated != nil {
		s.shown = s.translateLines(s.shown, s.err != nil, s.whole)
		s.whole = s.err != nil // its last event says how it ended
	}
	if s.keeping != nil {
		s.keepFromEvents(s.shown)
	}
	if !s.finished {
		s.turn.KeepReply(s.shown)
	}
	return nil
}

// timeLines moves lines from unread to shown. It stops after the first token's event, which is not to wait for the work that follows it.
func (s *stream) timeLines() {
	now, awaited := time.Now(), s.chunks == 0
	s.shown = (*s.buf)[:0]
	for line := range bytes.Lines(s.unread) {
		var event wire.Event
		s.shown, event = s.reader.Line(s.shown, line)
		s.unread = s.unread[len(line):]
		switch event {
		case wire.Token:
			s.noteToken(now)
		case wire.Last:
			s.last = true
		case wire.Other:
		}
		if awaited && s.chunks > 0 && len(line) <= len("\r\n") {
			break
		}
	}
}

func (x *exchange) noteToken(now time.Time) {
	x.chunks++
	x.lastToken = now
	if x.chunks == 1 && x.active != nil {
		x.firstToken = now
		x.active.Responding()
		x.lease.Ticket.FirstToken(now)
		x.out.stopKeepAlive()
	}
}

func (s *stream) send() error {
	if !s.begun {
		s.begun = true
		s.out.begin(s.resp.StatusCode, func(h http.Header) {
			s.setHeaders(h, s.resp)
			setStreamHeaders(h)
		})
	}
	if len(s.shown) == 0 {
		return nil
	}
	return s.out.write(s.shown)
}

// sendRest sends the reply's last event and whatever follows it. A stream that broke upstream breaks here.
func (s *stream) sendRest() {
	defer relayBuffers.Put(s.in)
	defer relayBuffers.Put(s.buf)
	err := s.send()
	for err == nil && s.err == nil {
		_ = s.read() // the stream has begun
		err = s.send()
	}
	if err != nil || !s.whole {
		breakConnection()
	}
	s.out.stopKeepAlive()
	s.out.w.Header().Set(http.TrailerPrefix+"Server-Timing", s.serverTiming())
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
