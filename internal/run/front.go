package run

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"log/slog"
	"net/http"
	"net/http/httputil"
	"net/url"
	"path"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/tidwall/sjson"

	"rekindle/backend"
	"rekindle/proxy"
	"rekindle/proxy/wire"
)

// front is what clients reach. It gives the host what concerns KV, and the engine everything else, or everything if there is no host.
type front struct {
	place  *backend.Relocation
	hasKey func(http.Header) bool
	model  string // Options.RunnerOf
	engine *backend.Client
	host   atomic.Pointer[backend.Client] // nil while there is none
	// settled is closed once it is known whether KV is kept. Until then the engine may be started again.
	settled chan struct{}
}

func newFront(place *backend.Relocation, engineURL string) *front {
	return &front{place: place, hasKey: proxy.KeyCheck(place.Keys), engine: backend.NewClient(engineURL, ""), settled: make(chan struct{})}
}

func (f *front) isSettled() bool {
	select {
	case <-f.settled:
		return true
	default:
		return false
	}
}

func (f *front) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	clean := path.Clean(r.URL.Path)
	api, isAPI := strings.CutPrefix(clean, f.place.Prefix)
	var closed *backend.Refusal
	if f.place.Closed != nil {
		closed = f.place.Closed(r.Method, api)
	}
	switch {
	case proxy.IsOwnRoute(clean):
		f.serveOwn(w, r, clean)
	case f.place.Direct != nil:
		f.serveDirect(w, r)
	case !isAPI:
		f.toEngine(w, r)
	case closed != nil && !f.hasKey(r.Header):
		askForKey(w)
	case closed != nil:
		refuse(w, closed.Status, closed.Message)
	case proxy.ConcernsKV(r.Method, api) && f.hasKey(r.Header):
		f.serveKV(w, r)
	default: // without its key, it is for the engine to say what a client may do
		f.toEngine(w, r)
	}
}

func (f *front) serveOwn(w http.ResponseWriter, r *http.Request, path string) {
	switch page := strings.TrimPrefix(path, "/rekindle"); {
	case !proxy.IsOwnRoute(r.URL.Path): // only dot segments make it one
		http.NotFound(w, r)
	case page == "/healthz":
		_, _ = io.WriteString(w, "ok\n") // a client that has left needs no answer
	case page == "/readyz" && !f.isSettled():
		refuse(w, http.StatusServiceUnavailable, loading)
	case proxy.NeedsKey(path) && !f.hasKey(r.Header):
		askForKey(w)
	case f.toHost(w, r, r.URL.EscapedPath()):
	case page == "/readyz":
		r.URL.Path = f.place.Prefix + "/health"
		f.toEngine(w, r)
	default:
		refuse(w, http.StatusServiceUnavailable, "The store is not open; the output of `rekindle run` says why.")
	}
}

// serveDirect holds back what may load a model until there is a host, which its runner will look for.
func (f *front) serveDirect(w http.ResponseWriter, r *http.Request) {
	if r.Method == http.MethodPost {
		select {
		case <-f.settled:
		case <-r.Context().Done():
			return
		}
	}
	if !f.place.Direct(w, r) {
		return
	}
	// The host sees only the rendered prompt, which is too late for this.
	if r.Header.Get(wire.MoveProjectTextHeader) == "1" && r.ContentLength > 0 && r.ContentLength <= proxy.DefaultMaxBody {
		body, err := io.ReadAll(r.Body)
		if err != nil {
			refuse(w, http.StatusBadRequest, "The request's body was cut short.")
			return
		}
		body = wire.MoveProjectText(r.URL.Path, body)
		r.Body, r.ContentLength = io.NopCloser(bytes.NewReader(body)), int64(len(body))
	}
	f.toEngine(w, r)
}

// serveKV keeps the body, so that the engine can still have the request if the host goes before its reply begins.
func (f *front) serveKV(w http.ResponseWriter, r *http.Request) {
	const presize = 1 << 20 // a client's word is not taken for more
	body := bytes.NewBuffer(make([]byte, 0, min(max(r.ContentLength, 0), presize)+bytes.MinRead))
	if _, err := body.ReadFrom(io.LimitReader(r.Body, proxy.DefaultMaxBody+1)); err != nil {
		refuse(w, http.StatusBadRequest, "The request's body was cut short.")
		return
	}
	select {
	case <-f.settled:
	case <-r.Context().Done():
		return
	}
	if body.Len() > proxy.DefaultMaxBody { // the host would refuse it, and the engine may not
		r.Body = io.NopCloser(io.MultiReader(body, r.Body))
		f.toEngine(w, r)
		return
	}
	if f.model != "" {
		if named, err := sjson.SetBytes(body.Bytes(), "model", f.model); err == nil {
			body = bytes.NewBuffer(named)
		}
	}
	r.GetBody = func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(body.Bytes())), nil }
	r.ContentLength, r.TransferEncoding = int64(body.Len()), nil
	if !f.toHost(w, r, strings.TrimPrefix(r.URL.EscapedPath(), f.place.Prefix)) {
		f.toEngine(w, r)
	}
}

// toHost reports whether it has answered.
func (f *front) toHost(w http.ResponseWriter, r *http.Request, path string) bool {
	host := f.host.Load()
	if host == nil {
		return false
	}
	peer := r.RemoteAddr
	if peer == "" || !r.ProtoAtLeast(1, 1) { // a socket file or HTTP/1.0 stands for a reverse proxy
		peer = "unknown"
	}
	return relay(w, r, host, path, peer) == nil || r.Context().Err() != nil
}

// loading is what llama-server itself says, and what some of its clients look for.
const loading = "Loading model"

func (f *front) toEngine(w http.ResponseWriter, r *http.Request) {
	switch err := relay(w, r, f.engine, r.URL.EscapedPath(), ""); {
	case err == nil:
	case !f.isSettled():
		refuse(w, http.StatusServiceUnavailable, loading)
	default:
		refuse(w, http.StatusBadGateway, "The engine did not answer: "+err.Error())
	}
}

func askForKey(w http.ResponseWriter) {
	w.Header().Set("WWW-Authenticate", "Bearer")
	refuse(w, http.StatusUnauthorized, "Send the engine's key, as a Bearer token or in x-api-key.")
}

func refuse(w http.ResponseWriter, status int, message string) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(map[string]any{"error": map[string]any{"code": status, "message": message}}) // a client that has left needs no error
}

var (
	errNotAGuest = errors.New("the host no longer has this engine")
	noLog        = slog.NewLogLogger(slog.DiscardHandler, slog.LevelError)
)

// relay passes a request on as the client wrote it. If it returns an error, it has written nothing.
func relay(w http.ResponseWriter, r *http.Request, to *backend.Client, escapedPath, peer string) (failure error) {
	target, err := url.Parse(to.Base() + "/" + strings.TrimPrefix(escapedPath, "/"))
	if err != nil {
		return err
	}
	target.RawQuery = r.URL.RawQuery
	if r.GetBody != nil {
		r.Body, _ = r.GetBody() // it cannot fail
	} else if r.ContentLength > 0 {
		// The transport reads once more after the last byte. If the reply has begun by then, the body is closed, and the error would cut the reply.
		r.Body = io.NopCloser(io.LimitReader(r.Body, r.ContentLength))
	}
	(&httputil.ReverseProxy{
		Rewrite: func(p *httputil.ProxyRequest) {
			p.Out.URL = target
			for name, values := range p.In.Header {
				if strings.HasPrefix(name, "X-Rekindle-") { // the host and the plugins trust these
					delete(p.Out.Header, name)
				} else if name == "Forwarded" || strings.HasPrefix(name, "X-Forwarded-") { // ReverseProxy has dropped them
					p.Out.Header[name] = values
				}
			}
			p.Out.Header.Del("Expect")
			if peer != "" {
				p.Out.Header.Set(peerHeader, peer)
			}
		},
		ModifyResponse: func(resp *http.Response) error {
			if resp.StatusCode == http.StatusMisdirectedRequest {
				return errNotAGuest
			}
			return nil
		},
		ErrorHandler: func(_ http.ResponseWriter, _ *http.Request, err error) { failure = err },
		Transport:    transport{to}, BufferPool: &buffers, ErrorLog: noLog,
	}).ServeHTTP(w, r)
	return failure
}

type transport struct{ *backend.Client }

func (t transport) RoundTrip(r *http.Request) (*http.Response, error) { return t.Do(r) }

type bufferPool struct{ pool sync.Pool }

var buffers = bufferPool{sync.Pool{New: func() any { return new([16 << 10]byte) }}}

func (p *bufferPool) Get() []byte  { return p.pool.Get().(*[16 << 10]byte)[:] }
func (p *bufferPool) Put(b []byte) { p.pool.Put((*[16 << 10]byte)(b)) }
