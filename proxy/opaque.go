package proxy

import (
	"context"
	"errors"
	"io"
	"net/http"

	"rekindle/backend"
	"rekindle/proxy/internal/pool"
	"rekindle/proxy/wire"
)

// passOpaque forwards a request that takes the engine's KV memory, such as embeddings on llama.cpp. It goes through
// the adapter, which first saves what the request would overwrite, and keeps it from other tenants' KV.
func passOpaque(ctx context.Context, on *pool.Lease, original *http.Request, req backend.Request, out *downstream, isLast func() bool) error {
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
