package proxy

import (
	"errors"
	"io"
	"net/http"
	"sync"
	"time"
)

// downstream writes to a client. A keep-alive timer shares it with the handler.
type downstream struct {
	w       http.ResponseWriter
	control *http.ResponseController
	alias   string // of a request that is passed on: the client's name for the model, if the engine has another

	mu        sync.Mutex
	committed bool // the status has gone out
	midEvent  bool
	wrote     time.Time
	renewed   time.Time // the write deadline
	keeper    *time.Timer
}

func newDownstream(w http.ResponseWriter) *downstream {
	return &downstream{w: w, control: http.NewResponseController(w)}
}

var relayBuffers = sync.Pool{New: func() any { b := make([]byte, 4<<10); return &b }}

// begin sends the status and headers with the next write, unless a keep-alive already has.
func (d *downstream) begin(status int, setHeaders func(http.Header)) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.committed {
		return
	}
	d.committed = true
	setHeaders(d.w.Header())
	d.w.WriteHeader(status)
}

// write sends b at once.
func (d *downstream) write(b []byte) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.flush(b)
}

func (d *downstream) flush(b []byte) error {
	d.wrote = time.Now()
	if d.wrote.Sub(d.renewed) > clientPatience/8 {
		d.renewed = d.wrote
		_ = d.control.SetWriteDeadline(d.wrote.Add(clientPatience)) // not every writer has deadlines
	}
	if n := len(b); n > 0 {
		d.midEvent = b[n-1] != '\n' || n > 2 && b[n-2] != '\n' && b[n-3] != '\n'
	}
	if _, err := d.w.Write(b); err != nil {
		return err
	}
	return d.control.Flush()
}

// keepAlive sends a sign of life after each silence of that length, until stopKeepAlive.
// The first one commits to status 200, so it comes late enough for most errors to come first.
func (d *downstream) keepAlive(every time.Duration, sign []byte) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.wrote = time.Now()
	d.keeper = time.AfterFunc(every, func() {
		d.mu.Lock()
		defer d.mu.Unlock()
		if d.keeper == nil {
			return
		}
		if silence := time.Since(d.wrote); silence < every {
			d.keeper.Reset(every - silence)
			return
		}
		if !d.committed {
			d.committed = true
			setStreamHeaders(d.w.Header())
			d.w.WriteHeader(http.StatusOK)
		}
		if d.midEvent || d.flush(sign) == nil {
			d.keeper.Reset(every)
		}
	})
}

// stopKeepAlive reports whether the status has gone out. After it, only the handler writes.
func (d *downstream) stopKeepAlive() (committed bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.keeper != nil {
		d.keeper.Stop()
		d.keeper = nil
	}
	return d.committed
}

func setStreamHeaders(h http.Header) {
	if h.Get("Content-Type") == "" {
		h.Set("Content-Type", "text/event-stream")
	}
	h.Set("Cache-Control", "no-cache")
	h.Set("X-Accel-Buffering", "no")
}

// copy relays a response as it comes, and breaks the connection if that breaks.
func (d *downstream) copy(resp *http.Response) {
	d.begin(resp.StatusCode, func(h http.Header) {
		copyHeaders(h, resp.Header)
		h["Content-Length"] = resp.Header["Content-Length"]
	})
	buffer := relayBuffers.Get().(*[]byte)
	defer relayBuffers.Put(buffer)
	for {
		n, err := resp.Body.Read(*buffer)
		if n > 0 && d.write((*buffer)[:n]) != nil || errors.Is(err, io.EOF) {
			return
		}
		if err != nil {
			breakConnection()
		}
	}
}
