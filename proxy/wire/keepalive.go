package wire

import (
	"net/http"
	"strings"
)

// KeepAlive is what tells a client, during a long prefill, that its stream is still alive.
func (f *Format) KeepAlive(request http.Header) []byte {
	const comment = ": keep-alive\n\n" // enough for a client that times its reads, as the SDKs do
	switch {
	case f == Messages:
		return []byte(comment + "event: ping\ndata: {\"type\":\"ping\"}\n\n")
	case f == Responses && strings.Contains(strings.ToLower(request.Get("Originator")+request.Get("User-Agent")), "codex"):
		// Codex times whole events, and skips those that it does not know. Nobody else gets
		// this one, because the SDKs' stream helpers fail on any event before response.created.
		return []byte(comment + "event: keepalive\ndata: {\"type\":\"keepalive\"}\n\n")
	}
	return []byte(comment)
}
