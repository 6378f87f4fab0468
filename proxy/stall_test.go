package proxy

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"rekindle/proxy/stats"
)

func newImpatientFleet(t *testing.T, members ...*member) *bench {
	b := newBench(t, nil, func(o *Options) { o.Backends, o.StallAfter = configsOf(0, members...), time.Second })
	b.proxy.pool.Probe(t.Context(), time.Minute)
	return b
}

// freeze keeps connections open and answers nothing, until thaw or the test's end.
func (m *member) freeze(t *testing.T) (thaw func()) {
	m.frozen.Lock()
	thaw = sync.OnceFunc(m.frozen.Unlock)
	t.Cleanup(thaw)
	return thaw
}

func TestARequestLeavesAStalledEngineForAnother(t *testing.T) {
	first, second := newMember(t, "m"), newMember(t, "m")
	b, body := newImpatientFleet(t, first, second), chatBody("m", "a")
	if b.servedBy(body) == second.URL {
		first, second = second, first
	}
	first.freeze(t)
	if got := b.servedBy(body); got != second.URL {
		t.Errorf("served by %s", got)
	}
}

func TestARequestWaitsForAStalledEngineIfThereIsNoOther(t *testing.T) {
	only := newMember(t, "m")
	b := newImpatientFleet(t, only)
	thaw := only.freeze(t)
	go func() {
		<-b.proxy.pool.All()[0].Stalled().Done()
		time.Sleep(100 * time.Millisecond) // for a wrong cancellation to happen
		thaw()
	}()
	b.servedBy(streamRequest)
}

func TestAStreamThatHasBegunWaitsOutASilentPrefill(t *testing.T) {
	only, prefilled := newMember(t, "m"), make(chan struct{})
	only.does(func(w http.ResponseWriter, _ *http.Request) {
		emit(w, roleEvent)
		<-prefilled
		emit(w, wholeStream)
	})
	b := newImpatientFleet(t, only)
	resp := b.open(t.Context(), chatPath, streamRequest)
	stalled, thaw := b.proxy.pool.All()[0].Stalled(), only.freeze(t)
	<-stalled.Done()
	time.Sleep(100 * time.Millisecond) // for a wrong cancellation to happen
	thaw()
	close(prefilled)
	if text, err := io.ReadAll(resp.Body); err != nil || !strings.HasSuffix(string(text), doneEvent) {
		t.Errorf("got %q and %v", text, err)
	}
}

func TestAStreamFromAStalledEngineBreaks(t *testing.T) {
	only := newMember(t, "m")
	defer only.holds()()
	b := newImpatientFleet(t, only)
	resp := b.open(t.Context(), chatPath, streamRequest)
	b.expect(resp, tokenEvent)
	only.freeze(t)
	if rest, err := io.ReadAll(resp.Body); err == nil || len(rest) > 0 || b.latest().Outcome != stats.Failed {
		t.Errorf("then came %q and %v, recorded as %s", rest, err, b.latest().Outcome)
	}
}

func TestAStreamThatWaitedOutOneStallBreaksAtTheNext(t *testing.T) {
	only := newMember(t, "m")
	defer only.holds()()
	b := newImpatientFleet(t, only)
	thaw := only.freeze(t)
	go func() {
		<-b.proxy.pool.All()[0].Stalled().Done()
		time.Sleep(100 * time.Millisecond) // for the request to choose to wait
		thaw()
	}()
	resp := b.open(t.Context(), chatPath, streamRequest)
	b.expect(resp, tokenEvent)
	only.freeze(t)
	defer time.AfterFunc(30*time.Second, func() { t.Error("the stream hangs"); resp.Body.Close() }).Stop()
	if rest, err := io.ReadAll(resp.Body); err == nil || len(rest) > 0 {
		t.Errorf("then came %q and %v", rest, err)
	}
}

// dialImpatient sends text to a proxy that gives its clients little time.
func dialImpatient(t *testing.T, reply http.HandlerFunc, text string) (*bench, net.Conn) {
	usual := clientPatience
	clientPatience = 200 * time.Millisecond
	t.Cleanup(func() { clientPatience = usual })
	b := newBench(t, reply)
	conn, err := net.Dial("tcp", strings.TrimPrefix(b.url, "http://"))
	b.must(err)
	t.Cleanup(func() { conn.Close() })
	b.must(conn.SetDeadline(time.Now().Add(time.Minute)))
	_, err = fmt.Fprintf(conn, "POST %s HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%s", chatPath, len(streamRequest), text)
	b.must(err)
	return b, conn
}

func TestAClientThatNeverFinishesSendingGets408(t *testing.T) {
	b, conn := dialImpatient(t, streams(wholeStream), streamRequest[:20])
	if got, err := io.ReadAll(conn); err != nil || !strings.HasPrefix(string(got), "HTTP/1.1 408") || b.lastReceived() != "" {
		t.Errorf("got %q and %v, and the engine %q", got, err, b.lastReceived())
	}
}

func TestAClientThatStopsReadingIsDroppedAndFreesTheEngine(t *testing.T) {
	freed, long := make(chan struct{}), strings.Replace(tokenEvent, "hi", strings.Repeat("x", 64<<10), 1)
	b, _ := dialImpatient(t, func(w http.ResponseWriter, r *http.Request) {
		defer close(freed)
		for r.Context().Err() == nil {
			emit(w, long)
		}
	}, streamRequest)
	if got := b.latest().Outcome; got != stats.Cancelled {
		t.Errorf("recorded as %s", got)
	}
	<-freed
}
