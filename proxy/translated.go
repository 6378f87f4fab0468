package proxy

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"regexp"
	"strings"

	"github.com/tidwall/gjson"

	"rekindle/backend"
	"rekindle/internal/translate"
	"rekindle/proxy/internal/pool"
	"rekindle/proxy/wire"
)

// This file gives Messages and Responses to an engine as chat. That is the choice for some
// kinds of engine. Of the others it is learned from their 404s, anew for each run of the engine.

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
	ok := resp.StatusCode == http.StatusOK && !isEventStream(resp)
	if !ok && resp.StatusCode != http.StatusNotFound && resp.StatusCode != http.StatusMethodNotAllowed {
		return false
	}
	start, _ := io.ReadAll(io.LimitReader(resp.Body, 16<<10)) // the status is enough, if no more comes
	unread(resp, start)
	// LM Studio answers an unknown route with 200 and an error, which has neither API's marks.
	if body := gjson.ParseBytes(start); ok && (body.Get("error").Type == gjson.Null || body.Get("id").Exists() || body.Get("type").Exists()) {
		return false
	}
	message := strings.ToLower(translate.EngineMessage(start))
	return !gjson.ValidBytes(start) || !strings.Contains(message, "model") && !strings.Contains(message, "resp_")
}

func isEventStream(resp *http.Response) bool {
	return strings.HasPrefix(resp.Header.Get("Content-Type"), "text/event-stream")
}

// unread puts what has been read of a reply's body back in front of the rest.
func unread(resp *http.Response, start []byte) {
	resp.Body = struct {
		io.Reader
		io.Closer
	}{io.MultiReader(bytes.NewReader(start), resp.Body), resp.Body}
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

// translateRequest makes req a chat request, and readies the translation of its reply.
func (x *exchange) translateRequest(ctx context.Context, req *backend.Request) error {
	if id := x.request.PreviousID; id != "" { // rekindle does not have it
		if x.lease.KeepsOwnRoutes() && !x.fitter.noOwnRoute {
			return errNeedsOwnRoute
		}
		return x.proxy.noPrevious(id)
	}
	x.fitter.refused = &x.proxy.refused
	if err := x.fitter.toChat(ctx, x.lease.Replica, x.request.Format, req, x.willKeep()); err != nil {
		return err
	}
	x.translated, x.record.LeftOut = x.fitter.chat.Reply, x.fitter.chat.LeftOut
	return nil
}

// refits reports whether a translated request that the engine has answered so may get through in another form.
func (x *exchange) refits(ctx context.Context, status int, body []byte) bool {
	if x.translated == nil || !isRefusal(status) {
		return false
	}
	x.leaveEngine(backend.NoCounts) // a probe may need its slot
	return x.fitter.refit(ctx, status, body)
}

var noSuchModel = regexp.MustCompile(`(?i)model_not_found|(no such|unknown|invalid) model|(model|repository)\b.{0,200}(not found|not exist|not available)`)

// chatStatus is the status for the client of a translated request. mlx-lm gives 404 for any chat that it
// refuses, and agents would tell their user that there is no such model.
func chatStatus(status int, body []byte) int {
	if status == http.StatusNotFound && translate.EngineMessage(body) != "" && !noSuchModel.Match(body) {
		return http.StatusBadRequest
	}
	return status
}

// translateWhole turns an unstreamed answer to a translated request into the client's API, an error too.
func (x *exchange) translateWhole(resp *http.Response, body []byte) []byte {
	resp.Header.Set("Content-Type", "application/json")
	if resp.StatusCode != http.StatusOK {
		resp.StatusCode = chatStatus(resp.StatusCode, body)
		e := engineError(resp.StatusCode, body)
		if resp.StatusCode == http.StatusNotFound && !gjson.ValidBytes(body) {
			e.Code, e.Message = "unsupported_api", fmt.Sprintf("The engine (%s) answered 404 to %s, given to it as %s: %.200q. Check the backend's url.",
				x.lease.Status().Engine.Kind, x.request.Format.Path, wire.Chat.Path, body)
		}
		return x.request.Format.TranslatedErrorBody(e, body)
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
