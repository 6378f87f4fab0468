package proxy

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
	"testing/iotest"
	"time"

	"github.com/tidwall/gjson"

	"rekindle/proxy/stats"
)

func (b *bench) expect(resp *http.Response, want string) {
	b.Helper()
	got := make([]byte, len(want))
	if _, err := io.ReadFull(resp.Body, got); err != nil || string(got) != want {
		b.Fatalf("read %.80q and %v, want %.80q", got, err, want)
	}
}

func TestEachChunkArrivesBeforeTheNextIsSentWhateverItsLength(t *testing.T) {
	next := make(chan string)
	b := newBench(t, func(w http.ResponseWriter, _ *http.Request) {
		emit(w, roleEvent)
		for event := range next {
			emit(w, event)
		}
	})
	defer close(next)
	resp := b.open(t.Context(), chatPath, streamRequest)
	b.expect(resp, roleEvent)
	long := strings.Replace(tokenEvent, "hi", strings.Repeat("x", 3<<20), 1)
	for _, event := range []string{tokenEvent, long, ": comment\r\n\r\n", finishEvent, doneEvent} {
		next <- event
		b.expect(resp, event)
	}
	// The engine has not closed the stream yet.
	if recent := b.stats().Recent; len(recent) != 1 || recent[0].ID != resp.Header.Get("X-Request-Id") || resp.Header.Get("X-Accel-Buffering") != "no" {
		t.Errorf("at the last event, the headers are %v and /stats has %+v", resp.Header, recent)
	}
}

func TestUsageIsAskedForAndHiddenUnlessTheClientAsked(t *testing.T) {
	withNull := strings.Replace(tokenEvent, "]}", `],"usage":null}`, 1)
	full := withNull + finishEvent + usageEvent + doneEvent
	b := newBench(t, streams(full))
	for options, want := range map[string]string{
		``:                       tokenEvent + finishEvent + doneEvent,
		`"stream_options":null,`: tokenEvent + finishEvent + doneEvent,
		`"stream_options":{"include_usage":false},`: tokenEvent + finishEvent + doneEvent,
		`"stream_options":{"include_usage":true},`:  full,
	} {
		resp, got := b.post(chatPath, "{"+options+streamRequest[1:])
		if got != want || !gjson.Get(b.lastReceived(), "stream_options.include_usage").Bool() {
			t.Errorf("with %s the engine got %s, and the client:\n%s", options, b.lastReceived(), got)
		}
		if rec := b.latest(); rec.State != stats.Prefix || rec.Source != stats.Memory || rec.CachedTokens != 900 {
			t.Errorf("recorded %+v", rec)
		}
		if header, trailer := resp.Header.Get("Server-Timing"), resp.Trailer.Get("Server-Timing"); !strings.Contains(header, "restore;dur=") || !strings.Contains(trailer, `state;desc="prefix"`) {
			t.Errorf("Server-Timing is %q, and then %q", header, trailer)
		}
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if log := b.log.String(); strings.Count(log, "state=prefix") != 4 || strings.Contains(log, "secret") {
		t.Errorf("want a line for each request, and no prompt:\n%s", log)
	}
}

func TestAnEngineThatCannotGiveUsageStillServes(t *testing.T) {
	const reply = tokenEvent + finishEvent + doneEvent
	strict := func(w http.ResponseWriter, r *http.Request) {
		if body, _ := io.ReadAll(r.Body); strings.Contains(string(body), "stream_options") {
			answers(http.StatusBadRequest, `{"error":{"message":"unknown field stream_options"}}`)(w, r)
			return
		}
		emit(w, reply)
	}
	for ask, tries := range map[bool]int{true: 2, false: 1} {
		b := newBench(t, strict, func(o *Options) { o.Backends[0].AskUsage = &ask })
		_, got := b.post(chatPath, streamRequest)
		if rec := b.latest(); got != reply || len(b.received) != tries || rec.State != stats.Unknown || rec.TTFT == 0 {
			t.Errorf("ask_usage %v: %d tries gave %q, recorded as %+v", ask, len(b.received), got, rec)
		}
	}
}

func TestARoleAloneIsNoFirstToken(t *testing.T) {
	const prefill = 80 * time.Millisecond
	b := newBench(t, func(w http.ResponseWriter, _ *http.Request) {
		emit(w, roleEvent)
		time.Sleep(prefill)
		emit(w, tokenEvent+finishEvent+usageEvent+doneEvent)
	})
	b.post(chatPath, streamRequest)
	if got := b.latest().TTFT; got < stats.Millis(prefill) {
		t.Errorf("TTFT is %v ms, less than the engine took", got)
	}
}

func TestAClientThatLeavesCancelsTheEngine(t *testing.T) {
	cancelled := make(chan struct{})
	b := newBench(t, func(w http.ResponseWriter, r *http.Request) {
		emit(w, tokenEvent)
		<-r.Context().Done()
		close(cancelled)
	})
	ctx, leave := context.WithCancel(t.Context())
	b.expect(b.open(ctx, chatPath, streamRequest), tokenEvent)
	leave()
	<-cancelled
	if rec, s := b.latest(), b.stats().States[stats.Unknown]; rec.Outcome != stats.Cancelled || s.Count != 1 || s.TTFT.P50 != 0 {
		t.Errorf("recorded %+v and %+v", rec, s)
	}
}

func TestABrokenStreamStaysBroken(t *testing.T) {
	for name, engine := range map[string]http.HandlerFunc{
		"a chunked stream is cut": func(w http.ResponseWriter, _ *http.Request) {
			emit(w, tokenEvent)
			panic(http.ErrAbortHandler)
		},
		"an HTTP/1.0 stream just closes": func(w http.ResponseWriter, _ *http.Request) {
			conn, _, _ := w.(http.Hijacker).Hijack()
			defer conn.Close()
			fmt.Fprint(conn, "HTTP/1.0 200 OK\r\nContent-Type: text/event-stream\r\n\r\n"+tokenEvent)
		},
	} {
		b := newBench(t, engine)
		got, err := io.ReadAll(b.open(t.Context(), chatPath, streamRequest).Body)
		if err == nil || string(got) != tokenEvent || b.latest().Outcome != stats.Failed || len(b.received) != 1 {
			t.Errorf("%s: read %q and %v after %d tries", name, got, err, len(b.received))
		}
	}
}

func TestAnErrorWithinAStreamIsPassedOnAndNotTimed(t *testing.T) {
	const stream = tokenEvent + `data: {"error":{"message":"out of memory"}}` + "\n\n" + doneEvent
	b := newBench(t, streams(stream))
	if _, got := b.post(chatPath, streamRequest); got != stream || b.latest().Outcome != stats.Failed {
		t.Errorf("got %q, recorded as %s", got, b.latest().Outcome)
	}
}

func TestKeepAlivesBridgeALongPrefillAndALateErrorStillArrives(t *testing.T) {
	const comment, ping = ": keep-alive\n\n", "event: ping\ndata: {\"type\":\"ping\"}\n\n"
	late := answers(http.StatusBadRequest, `{"error":{"message":"too long"}}`)
	for _, c := range []struct {
		path, sign string
		engine     http.HandlerFunc
		want       string
	}{
		{chatPath, comment, streams(tokenEvent + doneEvent), tokenEvent + doneEvent},
		{chatPath, comment, late, `data: {"error":{"code":"engine_error","message":"too long"`},
		{"/v1/responses", comment, late, "event: error\n"},
		{"/v1/messages", comment + ping, late, "event: error\n" + `data: {"error":{"message":"too long"`},
	} {
		prefilled := make(chan struct{})
		b := newBench(t, func(w http.ResponseWriter, r *http.Request) {
			<-prefilled
			c.engine(w, r)
		}, func(o *Options) { o.KeepAlive = 10 * time.Millisecond })
		resp := b.open(t.Context(), c.path, streamRequest)
		b.expect(resp, c.sign+c.sign)
		close(prefilled)
		rest, err := io.ReadAll(resp.Body)
		if got := strings.ReplaceAll(string(rest), c.sign, ""); err != nil || !strings.HasPrefix(got, c.want) {
			t.Errorf("%s: got %q and %v, want %q", c.path, got, err, c.want)
		}
	}
}

func FuzzLineSplitterLosesNothing(f *testing.F) {
	f.Add(tokenEvent + "a\r\nb")
	f.Fuzz(func(t *testing.T, stream string) {
		lines, got := lineSplitter{r: iotest.HalfReader(iotest.DataErrReader(strings.NewReader(stream)))}, ""
		for run, err := lines.next(); err == nil; run, err = lines.next() {
			if got += string(run); !strings.HasSuffix(got, "\n") && got != stream {
				t.Fatalf("a run ends within a line: %q", run)
			}
		}
		if got != stream {
			t.Fatalf("got %q", got)
		}
	})
}
