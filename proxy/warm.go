package proxy

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"

	"github.com/labstack/echo/v4"
	"github.com/tidwall/gjson"
	"github.com/tidwall/sjson"

	"rekindle/cache"
	"rekindle/internal/warm"
	"rekindle/proxy/internal/nextturn"
	"rekindle/proxy/stats"
	"rekindle/proxy/wire"
)

// warm serves /admin/cache/warm. A prompt that fails does not keep the others from being stored and pinned.
func (p *Proxy) warm(c echo.Context) (any, error) {
	ctx := c.Request().Context()
	order, err := p.readOrder(c)
	if err != nil {
		return nil, err
	}
	var result warm.Result
	var chains []cache.Chain
	for _, body := range order.Prompts {
		tokens, stored, err := p.warmOne(ctx, order, wire.Unambiguous(body))
		if ctx.Err() != nil {
			return nil, ctx.Err()
		}
		prompt := warm.Prompt{Tokens: tokens}
		if err != nil {
			prompt, order.Incomplete = warm.Prompt{Error: err.Error()}, true
		}
		result.Prompts, chains = append(result.Prompts, prompt), append(chains, stored...)
	}
	if order.Pin != "" && len(chains) > 0 {
		if err := p.pin(ctx, order, chains); err != nil {
			result.PinError = err.Error()
		}
		result.Pinned = result.PinError == ""
	}
	return result, nil
}

func (p *Proxy) pin(ctx context.Context, order warm.Order, chains []cache.Chain) error {
	if order.Incomplete && slices.ContainsFunc(p.store.Pins(), func(pin cache.Pin) bool { return pin.Name == order.Pin }) {
		return fmt.Errorf("the pin %q stays as it was, since not every prompt was stored; mend that, and warm again", order.Pin)
	}
	return p.store.Pin(ctx, order.Pin, chains...)
}

func (p *Proxy) readOrder(c echo.Context) (order warm.Order, err error) {
	memory := p.newReservation()
	defer memory.release()
	body, err := readBody(c.Response(), c.Request(), p.options().MaxBody, &memory)
	if err != nil {
		return order, err
	}
	if json.Unmarshal(body, &order) != nil || len(order.Prompts) == 0 {
		err = errors.New(`the body must be a JSON object with "prompts", a list of requests`)
	} else if !p.options().Persist {
		err = errors.New("cache.persist is off, so nothing can be stored; turn it on and restart the proxy")
	} else if order.Pin != "" {
		err = cache.CheckPinName(order.Pin)
	}
	if err == nil {
		order.Tenant, err = p.keys.Load().tenants().Choose(order.Tenant)
	}
	if err != nil {
		return order, wire.Error{Status: http.StatusBadRequest, Code: "invalid_value", Message: err.Error()}
	}
	return order, nil
}

// warmOne serves a prompt as a client's request is served, and returns once its KV is in the store.
func (p *Proxy) warmOne(ctx context.Context, order warm.Order, body []byte) (tokens int, stored []cache.Chain, err error) {
	format := formatOfBody(body)
	if format == nil {
		return 0, nil, errors.New(`it is JSON, but no request: it has none of "messages", "system", "input", "instructions" and "prompt"`)
	}
	model, err := p.modelToWarm(ctx, cmp.Or(order.Model, wire.ModelOf(body)))
	if err != nil {
		return 0, nil, err
	}
	body = format.PromptOnly(nextturn.Answerable(format, wire.WithModel(body, model)))
	if choice := gjson.GetBytes(body, "tool_choice"); cmp.Or(choice.Str, choice.Get("type").Str) != "none" {
		body, _ = sjson.DeleteBytes(body, "tool_choice") // one token is not the call that it may demand
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, format.Path, bytes.NewReader(body))
	if err != nil {
		return 0, nil, err
	}
	request.Header.Set("Content-Type", "application/json")
	x := p.newExchange(discardedReply{Writer: io.Discard, header: http.Header{}}, request, caller{tenant: order.Tenant, keyed: true}, format)
	x.warming = true
	collected := p.store.CollectChains(x.record.ID)
	err = x.inferAndSave(format)
	if stored = collected(); err == nil {
		err = x.whyNotStored(stored)
	}
	if err == nil && order.Pin == "" { // a pin checks this too, and knows the sizes
		err = p.store.CheckStored(ctx, stored...)
	}
	if err != nil {
		return 0, nil, err
	}
	return x.record.PromptTokens, stored, nil
}

func (x *exchange) inferAndSave(format *wire.Format) (err error) {
	defer func() {
		if cause := recover(); cause == http.ErrAbortHandler { //nolint:errorlint // it is a panic's value
			err = errors.New("the engine's reply broke off")
		} else if cause != nil {
			panic(cause)
		}
	}()
	x.infer(format)
	if x.record.Outcome != stats.OK {
		return errors.New(x.record.Error)
	}
	// An on-demand engine that has been stopped meanwhile has no adapter, and has ended its saves.
	if adapter := x.lease.Adapter(); adapter != nil {
		return adapter.AwaitSaves(x.original.Context())
	}
	return nil
}

func (x *exchange) whyNotStored(stored []cache.Chain) error {
	switch {
	case len(stored) > 0:
		return nil
	case x.request.NoStore:
		return errors.New("its prompt_cache_retention keeps it off the disk; remove that field")
	}
	why := cmp.Or(x.proxy.backendStats(x.lease.Replica).NotSaving, "it may be too short, or too large for the store; `rekindle doctor` checks the set-up")
	return errors.New("the engine computed it, but nothing was stored: " + why)
}

// modelToWarm is the named model, or else the only one that there is.
func (p *Proxy) modelToWarm(ctx context.Context, named string) (string, error) {
	if named != "" {
		return named, nil
	}
	entries, err := p.models(ctx)
	var names []string
	for _, entry := range entries {
		names = append(names, gjson.GetBytes(entry, "id").Str)
	}
	switch {
	case err != nil:
		return "", err
	case len(names) != 1:
		return "", fmt.Errorf("it names no model; give --model, one of: %s", strings.Join(names, ", "))
	}
	return names[0], nil
}

// formatOfBody tells a request's API from its fields, or returns nil. Where chat and Messages cannot be told apart, they give the same prompt.
func formatOfBody(body []byte) *wire.Format {
	has := func(paths ...string) bool {
		return slices.ContainsFunc(gjson.GetManyBytes(body, paths...), gjson.Result.Exists)
	}
	anthropicBlock := slices.ContainsFunc(gjson.GetBytes(body, "messages.#.content.#.type|@flatten").Array(), func(kind gjson.Result) bool {
		return slices.Contains([]string{"tool_use", "tool_result", "thinking", "image", "document"}, kind.Str)
	})
	switch {
	case has("input", "instructions"):
		return wire.Responses
	case has("system", "tools.0.input_schema") || anthropicBlock:
		return wire.Messages
	case has("messages.0"):
		return wire.Chat
	case has("prompt"):
		return wire.Completions
	}
	return nil
}

// discardedReply stands in for a client.
type discardedReply struct {
	io.Writer
	header http.Header
}

func (d discardedReply) Header() http.Header { return d.header }
func (discardedReply) WriteHeader(int)       {}
func (discardedReply) Flush()                {}
