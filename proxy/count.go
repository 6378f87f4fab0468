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

// sendCount is sendIfServed for a token count. Where translation is only the default, the engine's own route is
// still asked first: it needs no prefill. It fails with errLacksRoute if the request is to be counted as chat.
func sendCount(ctx context.Context, to *pool.Lease, original *http.Request, header http.Header, body []byte) (*http.Response, error) {
	translated := to.Translates(countedAPIs[original.URL.Path])
	if translated && !to.KeepsOwnRoutes() {
		return nil, errLacksRoute
	}
	resp, err := sendIfServed(ctx, to, original, header, body)
	if err == nil && translated && isRefusal(resp.StatusCode) {
		resp.Body.Close()
		return nil, errLacksRoute
	}
	return resp, err
}

// countAsChat answers a request for a token count with that of the chat that it becomes. Only the
// engine knows its template and tokenizer, so the count is always its own, never an estimate.
func countAsChat(ctx context.Context, on *pool.Lease, api *wire.Format, w http.ResponseWriter, original *backend.Request, isLast func() bool) error {
	fit := fitter{noOwnRoute: true}
	var got counted
	for again := true; again; again = fit.refit(ctx, got.status, got.body) {
		req := *original
		if err := fit.toChat(ctx, on.Replica, api, &req, translate.Stored{}); err != nil {
			return err
		}
		req.Body, _ = sjson.SetBytes(req.Body, "stream", false) // the paths are valid
		req.Body, _ = sjson.SetBytes(req.Body, "max_tokens", 1)
		// Where the engine cannot count a chat either, it has to run the prompt. Any other failure will show there too.
		if got = countByRoute(ctx, on.Replica, req); got.tokens < 0 {
			got = countByCompletion(ctx, on.Replica, req)
		}
	}
	switch {
	case got.err != nil:
		return got.err
	case turnedAway(got.status) && !isLast():
		return pool.ErrTryAnother
	case got.status != http.StatusOK:
		return engineError(chatStatus(got.status, got.body), got.body)
	case got.tokens < 0:
		return wire.Error{Status: http.StatusBadGateway, Code: "engine_error", Message: "The engine's chat completions have no usage, so rekindle cannot count tokens for it."}
	}
	w.Header().Set("Content-Type", "application/json")
	if api == wire.Responses {
		fmt.Fprintf(w, `{"object":"response.input_tokens","input_tokens":%d}`, got.tokens)
	} else {
		fmt.Fprintf(w, `{"input_tokens":%d}`, got.tokens)
	}
	return nil
}

// counted is an engine's answer to a chat whose tokens are wanted.
type counted struct {
	tokens int64 // -1 if it gave no count
	status int   // 0 if err is set
	body   []byte
	err    error
}

type counter func(ctx context.Context, on *pool.Replica, chat backend.Request) counted

func countByRoute(ctx context.Context, on *pool.Replica, chat backend.Request) counted {
	chat.Path += "/input_tokens"
	return postForCount(ctx, on, chat, "input_tokens")
}

// countByCompletion goes through the adapter, which restores what it has of the prompt and keeps tenants apart.
func countByCompletion(ctx context.Context, on *pool.Replica, chat backend.Request) counted {
	parsed, err := wire.Chat.Parse(chat.Body, chat.Tenant)
	if err != nil {
		return counted{tokens: -1, err: err}
	}
	chat.ID, chat.Model, chat.Salt, chat.Hashes, chat.NoStore = newRequestID(), parsed.Model, parsed.Salt, parsed.Hashes, true
	parsed.Release()
	admitted, err := on.Adapter().Begin(ctx, chat)
	if err != nil {
		return counted{tokens: -1, err: err}
	}
	defer admitted.Finish(backend.NoCounts)
	return postForCount(ctx, on, admitted.Apply(chat), "usage.prompt_tokens")
}

func postForCount(ctx context.Context, on *pool.Replica, req backend.Request, field string) counted {
	resp, err := on.Client().Forward(ctx, http.MethodPost, req.Path, req.Header, req.Body)
	if err != nil {
		return counted{tokens: -1, err: err}
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(io.LimitReader(resp.Body, maxHeld))
	if err != nil {
		return counted{tokens: -1, err: err}
	}
	got := counted{tokens: -1, status: resp.StatusCode, body: body}
	if count := gjson.GetBytes(body, field); count.Type == gjson.Number {
		got.tokens = count.Int()
	}
	return got
}
