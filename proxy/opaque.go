package proxy

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net/http"
	"strings"

	"rekindle/backend"
	"rekindle/proxy/internal/pool"
	"rekindle/proxy/wire"
)

// passOpaque forwards a request that takes the engine's KV memory, such as embeddings on llama.cpp. It goes through
// the adapter, which first saves what the request would overwrite, and keeps it from other tenants' KV.
func passOpaque(ctx context.Context, on *pool.Lease, original *http.Request, req backend.Request, out *downstream, isLast func() bool) error {
	// Python's servers read JSON that has a byte order mark, or is in UTF-16. A tenant's salt must get into that too.
	if kind := strings.ToLower(req.Header.Get("Content-Type")); req.Tenant != "" && (kind == "" || strings.Contains(kind, "json")) {
		req.Body = bytes.TrimPrefix(req.Body, []byte("\uFEFF"))
		if bytes.IndexByte(req.Body[:min(len(req.Body), 4)], 0) >= 0 {
			return wire.Error{Status: http.StatusBadRequest, Code: "invalid_json", Message: "The body is not JSON in UTF-8."}
		}
	}
	req.ID, req.Salt, req.Opaque = newRequestID(), wire.SaltOf(req.Body), true
	admitted, err := on.Adapter().Begin(ctx, req)
	if err != nil {
		return err
	}
	reply := &opaqueReply{active: admitted.ActiveRequest}
	defer reply.finish(false)
	req = admitted.Apply(req)
	resp, err := send(ctx, on, original, req.Header, req.Body)
	if err != nil {
		return err
	}
	if resp.StatusCode == http.StatusOK {
		reply.ReadCloser, resp.Body = resp.Body, reply
	}
	return relayUnread(resp, out, isLast)
}

// opaqueReply is the body of a successful reply. It tells the adapter when that begins and when it ends.
type opaqueReply struct {
	io.ReadCloser
	active          backend.ActiveRequest
	begun, finished bool
}

func (r *opaqueReply) Read(b []byte) (int, error) {
	n, err := r.ReadCloser.Read(b)
	if n > 0 && !r.begun {
		r.begun = true
		r.active.Responding()
	}
	if errors.Is(err, io.EOF) {
		r.finish(true)
	}
	return n, err
}

// finish does nothing the second time.
func (r *opaqueReply) finish(complete bool) {
	if !r.finished {
		outcome := backend.NoCounts
		r.finished, outcome.Complete = true, complete
		r.active.Finish(outcome)
	}
}
