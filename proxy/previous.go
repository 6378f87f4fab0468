package proxy

import (
	"bytes"
	"errors"
	"net/http"

	"github.com/tidwall/gjson"
	"github.com/tidwall/sjson"

	"rekindle/internal/translate"
	"rekindle/proxy/internal/responses"
	"rekindle/proxy/wire"
)

// This file serves previous_response_id and item_reference, and keeps responses for them.

func (p *Proxy) noPrevious(id string) wire.Error {
	e := p.notKept(id)
	e.Status, e.Code, e.Param = http.StatusBadRequest, "previous_response_not_found", "previous_response_id"
	e.Message = "previous_response_id: " + e.Message + " Or send the whole conversation as input."
	return e
}

// refusesPrevious reports whether an engine's error is about the request's previous_response_id.
func (x *exchange) refusesPrevious(status int, body []byte) bool {
	id := x.request.PreviousID
	return id != "" && (status == http.StatusBadRequest || status == http.StatusNotFound) &&
		(bytes.Contains(body, []byte("previous_response_id")) || bytes.Contains(body, []byte(id)))
}

// continued is a request with the whole conversation of an earlier response before its input.
func continued(body []byte, earlier responses.Record) ([]byte, error) {
	body, err := translate.Continue(body, earlier.Input, []byte(gjson.GetBytes(earlier.Response, "output").Raw))
	return body, badRequest(err)
}

// withKeptConversation is resume for a request that is only counted. If rekindle lacks the text of
// the response that it follows, the body stays, and that response's backend and id are returned.
func (p *Proxy) withKeptConversation(who caller, body []byte) (whole []byte, owner, previousID string, err error) {
	r, err := wire.Responses.Parse(body, who.tenant)
	if err != nil {
		return nil, "", "", err
	}
	defer r.Release()
	if resolved, err := p.withItems(who, r.Body); err != nil {
		return nil, "", "", err
	} else if resolved != nil {
		body = resolved
	}
	if r.PreviousID == "" {
		return body, "", "", nil
	}
	earlier, mayAsk := p.lookUp(who, r.PreviousID)
	switch {
	case earlier.Response != nil:
		whole, err = continued(body, earlier)
		return whole, "", "", err
	case !mayAsk:
		return nil, "", "", p.noPrevious(r.PreviousID)
	}
	return body, earlier.Backend, r.PreviousID, nil
}

// resume readies a Responses request. If it follows a response that an engine has, it returns the name of
// that backend. If only rekindle has the response, the request becomes one that holds the whole conversation.
func (x *exchange) resume() (backend string, err error) {
	p, r := x.proxy, x.request
	var earlier responses.Record
	toEngine := true
	if r.PreviousID != "" {
		earlier, toEngine = p.lookUp(x.who, r.PreviousID)
		if earlier.Response == nil && !toEngine {
			return "", p.noPrevious(r.PreviousID)
		}
		toEngine = toEngine && (earlier.Response == nil || p.engineHas(x.original, x.who, earlier.Backend, r.PreviousID))
	}
	keepsText := r.Stored && !r.NoStore && p.options().KeepResponses > 0 && (r.PreviousID == "" || earlier.Response != nil)
	// With one backend and no keys, there is nobody to tell apart.
	onDisk := r.Stored && (keepsText || !toEngine || x.who.keyed || len(p.pool.Among(guestOf(x.original))) > 1)
	if inMemory := r.Stored && !r.NoStore; onDisk || inMemory || !toEngine {
		x.keeping = &keeping{previousID: r.PreviousID, onDisk: onDisk, inMemory: inMemory}
	}
	resolved, err := p.withItems(x.who, r.Body)
	if err == nil && resolved != nil {
		err = x.expandTo(resolved)
	}
	if err != nil || toEngine && !keepsText {
		return earlier.Backend, err
	}
	whole, err := continued(x.request.Body, earlier)
	if err != nil {
		return "", err
	}
	if keepsText {
		x.keeping.input = inputOf(whole)
	}
	if toEngine {
		return earlier.Backend, nil
	}
	return "", x.expandTo(whole)
}

func inputOf(body []byte) []byte { return []byte(gjson.GetBytes(body, "input").Raw) }

// expandTo replaces the request with one that holds what it only named.
func (x *exchange) expandTo(whole []byte) error {
	if limit := x.proxy.options().MaxBody; int64(len(whole)) > limit {
		return tooLarge(limit)
	}
	if err := x.memory.grow(memoryPerByte * int64(len(whole))); err != nil {
		return err
	}
	expanded, err := x.parse(x.request.Format, whole)
	if err == nil {
		x.request.Release()
		x.request = expanded
	}
	return err
}

// withItems returns a request with the items that it refers to, or nil if rekindle has none of them.
func (p *Proxy) withItems(who caller, body []byte) ([]byte, error) {
	resolved, err := translate.Resolve(body, p.options().MaxBody, func(id string) []byte {
		record, found := p.responses.Memory.Get(who.tenant, id)
		if !found {
			record, _ = p.lookUp(who, id)
		}
		return record.Response
	})
	if errors.Is(err, translate.ErrTooLarge) {
		return nil, tooLarge(p.options().MaxBody)
	}
	return resolved, badRequest(err)
}

// keeping is what a Responses request leaves to be recorded with its reply.
type keeping struct {
	previousID string
	// onDisk has the response's owner noted, and its text if input is set.
	onDisk bool
	input  []byte
	// inMemory has a translated response held for references to its items. If heldInput is set, it can be continued too.
	inMemory  bool
	heldInput []byte
}

// willKeep decides what is kept of a response that is about to be translated. An engine
// that keeps responses in its memory does not see this one, so rekindle does that in its place.
func (x *exchange) willKeep() translate.Stored {
	k := x.keeping
	if k == nil {
		return translate.Stored{}
	}
	k.heldInput = nil
	if k.inMemory && k.input == nil && x.lease.Status().Engine.Translation.KeepsResponses {
		if whole, err := continued(x.request.Body, responses.Record{}); err == nil { // the translation refuses what fails here
			k.heldInput = inputOf(whole)
		}
	}
	return translate.Stored{PreviousID: k.previousID, Kept: k.input != nil || k.heldInput != nil}
}

// keepFromEvents records the response that ends a stream. One that runs in the background
// is recorded when it begins too, since the client may come back for it at any time.
func (x *exchange) keepFromEvents(events []byte) {
	for line := range bytes.Lines(events) {
		data, isData := bytes.CutPrefix(line, []byte("data:"))
		if !isData || !bytes.Contains(data, []byte(`"response"`)) {
			continue
		}
		switch kind := gjson.GetBytes(data, "type").Str; {
		case kind == "response.completed", kind == "response.incomplete", kind == "response.created" && gjson.GetBytes(data, "response.background").Bool():
			x.keep([]byte(gjson.GetBytes(data, "response").Raw))
		}
	}
}

// keep records a response before the client has it. A failure costs only the later requests that name it.
func (x *exchange) keep(response []byte) {
	k, id := x.keeping, gjson.GetBytes(response, "id").Str
	var record responses.Record
	if x.translated == nil {
		record.Backend = x.lease.Name()
	}
	if status := gjson.GetBytes(response, "status").Str; k.input != nil && status != "queued" && status != "in_progress" && gjson.ValidBytes(response) {
		record.Input, record.Response = k.input, response
		if k.previousID != "" { // an engine that was sent the whole conversation does not know it
			record.Response, _ = sjson.SetBytes(response, "previous_response_id", k.previousID) // the path is valid
		}
	}
	onDisk, inMemory := k.onDisk && (record.Backend != "" || record.Response != nil), k.inMemory && x.translated != nil
	if id == "" || !onDisk && !inMemory {
		return
	}
	p := x.proxy
	p.store.NoteResponse(x.record.ID, id)
	var err error
	if inMemory {
		held := responses.Record{Input: k.heldInput, Response: response}
		if held.Input == nil {
			held = responses.Record{Input: []byte("null"), Response: []byte(gjson.GetBytes(response, "{output}").Raw)}
		}
		err = p.responses.Memory.Put(x.who.tenant, id, held)
	}
	if onDisk {
		err = p.responses.Put(x.who.tenant, id, record)
	}
	if err == nil && p.store.Purged(x.record.ID) { // asked last, since a purge may come at any moment
		err = p.responses.Delete(x.who.tenant, id)
	}
	if err != nil {
		p.log.Warn("a response was not kept; check keep_responses and the disk", "id", x.record.ID, "cause", err)
	}
}
