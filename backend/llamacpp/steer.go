package llamacpp

import (
	"bytes"
	"fmt"
	"net/http"
	"slices"

	"rekindle/backend"
	"rekindle/backend/llamacpp/internal/placement"
)

// steer returns the body to send for a plan. Every client's prompt passes through here, also the steps that
// rekindle cuts from it. The engine knows no tenants, so unless the plan allows reuse, it is told to compute everything.
//
// The fields go last, where they override however many of that name the client sent.
func steer(body []byte, p placement.Plan) []byte {
	var fields []byte
	if p.Slot != placement.NoSlot {
		fields = fmt.Appendf(fields, `,"id_slot":%d`, p.Slot)
	}
	if !p.Reuse {
		fields = append(fields, `,"cache_prompt":false`...)
	}
	front, isObject := bytes.CutSuffix(bytes.TrimSpace(body), []byte("}"))
	if front = bytes.TrimSpace(front); fields == nil || !isObject || !bytes.HasPrefix(front, []byte("{")) {
		return body
	}
	if len(front) == 1 {
		fields = fields[1:]
	}
	return slices.Concat(front, fields, []byte("}"))
}

var errCannotIsolate = backend.Refusal{
	Status: http.StatusServiceUnavailable,
	Message: "llama-server could answer this route from another tenant's KV, and rekindle cannot empty its memory first. " +
		"Let rekindle start the engine, with the backend's command, or start it with --cache-ram 0 and without --no-slots.",
}

// sendUnplanned leaves the slot to the engine. It calls done when the request ends.
func sendUnplanned(outgoing backend.Request, reuse bool, identity backend.Identity, done func()) (backend.Admission, error) {
	if outgoing.Opaque && !reuse { // these routes do not heed cache_prompt
		return backend.Admission{}, errCannotIsolate
	}
	body := steer(outgoing.Body, placement.Plan{Slot: placement.NoSlot, Reuse: reuse})
	return backend.Admission{ActiveRequest: unplanned{backend.PlainRequest{Engine: identity}, done}, Body: body}, nil
}

type unplanned struct {
	backend.PlainRequest
	done func()
}

func (u unplanned) Finish(backend.Outcome) backend.Reuse {
	u.done()
	return backend.Reuse{}
}
