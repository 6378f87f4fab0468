package proxy

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"

	"github.com/tidwall/gjson"

	"rekindle/backend"
	"rekindle/internal/translate"
	"rekindle/proxy/internal/pool"
	"rekindle/proxy/wire"
)

// This file gives Messages and Responses to an engine that has only chat. Which
// engines those are is learned from their 404s, anew for each run of the engine.

// errLacksRoute is an attempt that found the engine without the request's API.
var errLacksRoute = errors.New("the engine lacks this route")

// sendIfServed is send for a route that not every engine has. It fails with errLacksRoute if this one does not.
func sendIfServed(ctx context.Context, to *pool.Lease, original *http.Request, header http.Header, body []byte) (*http.Response, error) {
	resp, err := send(ctx, to, original, header, body)
	if err == nil && saysNoRoute(resp) {
		resp.Body.Close()
		return nil, errLacksRoute
	}
	if err == nil || ctx.Err() != nil {
		return resp, err
	}
	// mlx-lm hangs up on such a request without reading it, and the reset can overtake its 404. An empty one is safe from that.
	ctx, cancel := context.WithTimeout(ctx, pool.ProbePatience)
	defer cancel()
	header = header.Clone()
	header.Set("Content-Type", "application/json")
	if resp, failed := send(ctx, to, original, header, nil); failed == nil {
		defer resp.Body.Close()
		if saysNoRoute(resp) {
			return nil, errLacksRoute
		}
	}
	return nil, err
}

// saysNoRoute tells a missing route from a missing model or response. It leaves the body to be read.
func saysNoRoute(resp *http.Response) bool {
	if resp.StatusCode != http.StatusNotFound && resp.StatusCode != http.StatusMethodNotAllowed {
		return false
	}
	start, _ := io.ReadAll(io.LimitReader(resp.Body, 16<<10)) // the status is enough, if no more comes
	resp.Body = struct {
		io.Reader
		io.Closer
	}{io.MultiReader(bytes.NewReader(start), resp.Body), resp.Body}
	_, message := translate.EngineError(start)
	message = strings.ToLower(message)
	return !gjson.ValidBytes(start) || !strings.Contains(message, "model") && !strings.Contains(message, "resp_")
}

// toChat translates a request, or says in the API's own terms why it cannot.
func toChat(to *pool.Replica, api *wire.Format, body []byte, stored translate.Stored) (chat []byte, reply *translate.Reply, err error) {
	t := to.Status().Engine.Translation
	o := translate.Options{Extensions: t.Always || t.ByDefault, ThinkingBudget: t.ThinkingBudget, NoNamedTool: t.NoNamedTool}
	if api == wire.Messages {
		chat, reply, err = translate.Messages(body, o)
	} else {
		chat, reply, err = translate.Responses(body, o, stored)
	}
	return chat, reply, badRequest(err)
}

func badRequest(err error) error {
	if err == nil {
		return nil
	}
	if field, ok := errors.AsType[*translate.FieldError](err); ok {
		return wire.Error{Status: http.StatusBadRequest, Code: "unsupported_value", Param: field.Field, Message: field.Error()}
	}
	return wire.Error{Status: http.StatusBadRequest, Code: "invalid_json", Message: fmt.Sprintf("The body cannot be read: %v.", err)}
}

// asChat points a request at the chat route. Anthropic's clients send their key where a chat server does not look.
func asChat(req *backend.Request, chat []byte) {
	req.Path, req.Body = wire.Chat.Path, chat
	req.Header.Set("Content-Type", "application/json")
	if key := req.Header.Get("X-Api-Key"); key != "" && req.Header.Get("Authorization") == "" {
		req.Header.Set("Authorization", "Bearer "+key)
	}
}

// translateRequest makes req a chat request, and readies the translation of its reply.
func (x *exchange) translateRequest(req *backend.Request) error {
	if id := x.request.PreviousID; id != "" {
		return x.proxy.noPrevious(id)
	}
	chat, reply, err := toChat(x.lease.Replica, x.request.Format, req.Body, x.keeping.stored())
	x.translated = reply
	asChat(req, chat)
	return err
}

// translateWhole turns an unstreamed answer to a translated request into the client's API, an error too.
func (x *exchange) translateWhole(resp *http.Response, body []byte) []byte {
	resp.Header.Set("Content-Type", "application/json")
	if resp.StatusCode != http.StatusOK {
		e := engineError(resp.StatusCode, body)
		if resp.StatusCode == http.StatusNotFound && !gjson.ValidBytes(body) {
			e.Code, e.Message = "unsupported_api", fmt.Sprintf("The engine (%s) answered 404 to %s and to %s: %.200q. Check the backend's url.",
				x.lease.Status().Engine.Kind, x.request.Format.Path, wire.Chat.Path, body)
		}
		return x.request.Format.ErrorBody(e)
	}
	reply, err := x.translated.Whole(body, x.request.Stream)
	if err != nil {
		resp.StatusCode = http.StatusBadGateway
		return x.request.Format.ErrorBody(wire.Error{Status: resp.StatusCode, Code: "engine_error", Message: "The engine gave no chat completion. " + err.Error()})
	}
	if x.request.Stream { // and the engine did not heed that
		resp.Header.Set("Content-Type", "text/event-stream")
	}
	return reply
}

// translateLines gives the events for some lines of a chat stream. Once the stream is over, no lines come, and it gives the ending.
func (x *exchange) translateLines(lines []byte, over, inGoodOrder bool) (events []byte) {
	if over {
		events = x.translated.End(!inGoodOrder)
	} else {
		events = x.translated.Lines(lines)
	}
	if x.translated.Failed() && x.original.Context().Err() == nil {
		x.reader.Failed = true
	}
	return events
}

func engineError(status int, body []byte) wire.Error {
	code, message := translate.EngineError(body)
	return wire.Error{Status: status, Code: cmp.Or(code, "engine_error"), Param: gjson.GetBytes(body, "error.param").Str, Message: message}
}
