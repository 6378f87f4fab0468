package proxy

import (
	"context"
	"fmt"
	"io"
	"net/http"

	"github.com/tidwall/gjson"
	"github.com/tidwall/sjson"

	"rekindle/backend"
	"rekindle/internal/translate"
	"rekindle/proxy/internal/pool"
	"rekindle/proxy/wire"
)

// countedAPIs has the APIs whose prompts can be counted as chat, by the route that counts them.
var countedAPIs = map[string]*wire.Format{"/v1/messages/count_tokens": wire.Messages, "/v1/responses/input_tokens": wire.Responses}

// sendCount is sendIfServed for a token count. An engine that is given chat must count that chat, not its own conversion.
func sendCount(ctx context.Context, to *pool.Lease, original *http.Request, header http.Header, body []byte) (*http.Response, error) {
	if to.Translates(countedAPIs[original.URL.Path]) {
		return nil, errLacksRoute
	}
	return sendIfServed(ctx, to, original, header, body)
}

// countAsChat answers a request for a token count that the engine is not to be asked for. Only the
// engine knows its template and tokenizer, so the count is always its own, never an estimate.
func countAsChat(ctx context.Context, on *pool.Lease, api *wire.Format, w http.ResponseWriter, req *backend.Request, isLast func() bool) error {
	chat, _, err := toChat(on.Replica, api, req.Body, translate.Stored{})
	if err != nil {
		return err
	}
	chat, _ = sjson.SetBytes(chat, "stream", false) // the paths are valid
	chat, _ = sjson.SetBytes(chat, "max_tokens", 1)
	asChat(req, chat)
	// Where the engine cannot count a chat either, it has to run the prompt. Any other failure will show there too.
	_, body, _ := post(ctx, on, wire.Chat.Path+"/input_tokens", req)
	count := gjson.GetBytes(body, "input_tokens")
	if count.Type != gjson.Number {
		var status int
		status, body, err = completeOneToken(ctx, on, req)
		switch {
		case err != nil:
			return err
		case turnedAway(status) && !isLast():
			return pool.ErrTryAnother
		case status != http.StatusOK:
			return engineError(status, body)
		}
		count = gjson.GetBytes(body, "usage.prompt_tokens")
	}
	if count.Type != gjson.Number {
		return wire.Error{Status: http.StatusBadGateway, Code: "engine_error", Message: "The engine's chat completions have no usage, so rekindle cannot count tokens for it."}
	}
	w.Header().Set("Content-Type", "application/json")
	if api == wire.Responses {
		fmt.Fprintf(w, `{"object":"response.input_tokens","input_tokens":%d}`, count.Int())
	} else {
		fmt.Fprintf(w, `{"input_tokens":%d}`, count.Int())
	}
	return nil
}

// completeOneToken goes through the adapter, which restores what it has of the prompt and keeps tenants apart.
func completeOneToken(ctx context.Context, on *pool.Lease, req *backend.Request) (status int, body []byte, err error) {
	parsed, err := wire.Chat.Parse(req.Body, req.Tenant)
	if err != nil {
		return 0, nil, err
	}
	req.ID, req.Model, req.Salt, req.Hashes, req.NoStore = newRequestID(), parsed.Model, parsed.Salt, parsed.Cuts, true
	parsed.Release()
	admitted, err := on.Adapter().Begin(ctx, *req)
	if err != nil {
		return 0, nil, err
	}
	defer admitted.Finish(backend.NoCounts)
	*req = admitted.Apply(*req)
	return post(ctx, on, req.Path, req)
}

func post(ctx context.Context, on *pool.Lease, path string, req *backend.Request) (status int, body []byte, err error) {
	resp, err := on.Client().Forward(ctx, http.MethodPost, path, req.Header, req.Body)
	if err != nil {
		return 0, nil, err
	}
	defer resp.Body.Close()
	body, err = io.ReadAll(io.LimitReader(resp.Body, maxHeld))
	return resp.StatusCode, body, err
}
