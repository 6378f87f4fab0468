package proxy

import (
	"context"
	"net/http"
	"net/textproto"
	"strings"

	"rekindle/proxy/internal/pool"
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
func send(ctx context.Context, to *pool.Lease, original *http.Request, header http.Header, body []byte) (*http.Response, error) {
	return sendTo(ctx, to, original.Method, original.URL.RequestURI(), header, body)
}

func sendTo(ctx context.Context, to *pool.Lease, method, target string, header http.Header, body []byte) (*http.Response, error) {
	resp, err := to.Client().Forward(ctx, method, target, header, body)
	if err == nil && turnedAway(resp.StatusCode) && resp.Header.Get("Retry-After") == "" {
		resp.Header.Set("Retry-After", "1")
	}
	return resp, err
}

// turnedAway reports whether a status speaks of the engine and not of the request, so that another replica may do better.
func turnedAway(status int) bool {
	return status == http.StatusTooManyRequests || status == http.StatusBadGateway || status == http.StatusServiceUnavailable
}
