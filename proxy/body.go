package proxy

import (
	"bufio"
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zlib"
	"github.com/klauspost/compress/zstd"

	"rekindle/proxy/wire"
)

// clientPatience is how long a client may go without sending more of its request, or taking more of the reply.
var clientPatience = time.Minute

// readBody returns the request's body, decompressed.
func readBody(w http.ResponseWriter, r *http.Request, limit int64, memory *reservation) ([]byte, error) {
	if r.ContentLength > limit {
		if r.Header.Get("Expect") == "" {
			discardRest(w, r)
		}
		return nil, tooLarge(limit)
	}
	control := http.NewResponseController(w)
	decoded, err := decompress(&patientReader{r: io.LimitReader(r.Body, limit+1), control: control}, r.Header.Get("Content-Encoding"), memory)
	const maxUnearned = 1 << 20 // a declared length alone gets no more of a buffer than this
	body, expected := new(bytes.Buffer), min(max(r.ContentLength, 0), maxUnearned)
	if err == nil {
		defer decoded.Close()
		err = memory.grow(expected)
	}
	if err == nil {
		body = bytes.NewBuffer(make([]byte, 0, expected+bytes.MinRead))
		_, err = body.ReadFrom(reservingReader{io.LimitReader(decoded, limit+1), memory})
	}
	if refusal, ok := errors.AsType[wire.Error](err); ok {
		discardRest(w, r)
		return nil, refusal
	}
	switch {
	case int64(body.Len()) > limit:
		discardRest(w, r)
		return nil, tooLarge(limit)
	case errors.Is(err, os.ErrDeadlineExceeded):
		return nil, wire.Error{Status: http.StatusRequestTimeout, Code: "request_timeout", Message: fmt.Sprintf("No more of the body arrived for %s.", clientPatience)}
	case err != nil:
		return nil, wire.Error{Status: http.StatusBadRequest, Code: "unreadable_body", Message: fmt.Sprintf("The body cannot be read: %v.", err)}
	}
	// A deadline left in place would cancel the request while it waits for the engine.
	_ = control.SetReadDeadline(time.Time{})
	return body.Bytes(), nil
}

// discardRest takes a refused body for a moment. Most clients read nothing until they
// have sent it all, and would see a broken pipe in place of the error.
func discardRest(w http.ResponseWriter, r *http.Request) {
	if http.NewResponseController(w).SetReadDeadline(time.Now().Add(time.Second)) == nil {
		_, _ = io.Copy(io.Discard, r.Body) // the refusal goes out either way
	}
}

func tooLarge(limit int64) error {
	return wire.Error{Status: http.StatusRequestEntityTooLarge, Code: "body_too_large", Message: fmt.Sprintf(
		"The body is over %s, counted after decompression. Send less, or raise max_body in rekindle's config.", humanize.IBytes(uint64(limit)))}
}

func decompress(r io.Reader, encoding string, memory *reservation) (io.ReadCloser, error) {
	switch strings.ToLower(strings.TrimSpace(encoding)) {
	case "", "identity":
		return io.NopCloser(r), nil
	case "gzip", "x-gzip":
		return gzip.NewReader(r)
	case "deflate":
		return zlib.NewReader(r)
	case "zstd":
		return newZstdReader(r, memory)
	}
	return nil, wire.Error{Status: http.StatusUnsupportedMediaType, Code: "unknown_encoding", Message: fmt.Sprintf(
		"Content-Encoding %.40q is not supported; use gzip, deflate, zstd or none.", encoding)}
}

// newZstdReader reserves the window that a body declares, since the decoder allocates that before any of it is filled.
func newZstdReader(r io.Reader, memory *reservation) (io.ReadCloser, error) {
	const minWindow, maxWindow = 2 << 20, 64 << 20
	buffered := bufio.NewReader(r)
	start, _ := buffered.Peek(zstd.HeaderMaxSize) // the decoder reports a header that is cut short or bad
	var header zstd.Header
	_ = header.Decode(start)
	window := min(max(cmp.Or(header.WindowSize, header.FrameContentSize), minWindow), maxWindow)
	if err := memory.grow(2 * int64(window)); err != nil {
		return nil, err
	}
	decoder, err := zstd.NewReader(buffered, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(window))
	if err != nil {
		return nil, err
	}
	return decoder.IOReadCloser(), nil
}

// patientReader moves the read deadline on as long as data keeps coming.
type patientReader struct {
	r       io.Reader
	control *http.ResponseController
	renewed time.Time
}

func (p *patientReader) Read(b []byte) (int, error) {
	if now := time.Now(); now.Sub(p.renewed) > clientPatience/8 {
		p.renewed = now
		_ = p.control.SetReadDeadline(now.Add(clientPatience)) // not every writer has deadlines
	}
	return p.r.Read(b)
}
