package proxy

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"github.com/labstack/echo/v4"
	"github.com/tidwall/gjson"

	"rekindle/backend"
	"rekindle/internal/translate"
	"rekindle/proxy/internal/pool"
	"rekindle/proxy/internal/responses"
	"rekindle/proxy/wire"
)

// ownersLimit bounds a tenant's records while they hold no text: that is 4,096 of them.
const ownersLimit = 16 << 20

// openResponses starts removing those that are too old, until stopExpiry.
func (p *Proxy) openResponses() {
	age := p.options().ResponsesMaxAge
	p.responses = responses.Open(filepath.Join(p.store.Dir(), responses.Folder), cmp.Or(p.options().KeepResponses, ownersLimit), age)
	ctx, stop := context.WithCancel(context.Background())
	var expiry sync.WaitGroup
	expiry.Go(func() {
		for age > 0 && ctx.Err() == nil {
			if err := p.responses.Expire(time.Now()); err != nil {
				p.log.Warn("old responses could not be removed", "cause", err)
			}
			_ = backend.Sleep(ctx, min(max(age/10, 100*time.Millisecond), time.Minute)) // the loop looks at ctx
		}
	})
	p.stopExpiry = func() {
		stop()
		expiry.Wait()
	}
}

// lookUp finds what is known of a response. mayAsk says whether an engine may be asked for it: an engine
// cannot tell tenants apart, so with keys that needs a record. With none, Backend may be empty, for any.
func (p *Proxy) lookUp(who caller, id string) (record responses.Record, mayAsk bool) {
	if held, _ := p.responses.Memory.Get(who.tenant, id); gjson.ParseBytes(held.Input).IsArray() {
		return held, false
	}
	record, found := p.responses.Get(who.tenant, id)
	if p.options().KeepResponses == 0 {
		record.Input, record.Response = nil, nil
	}
	if found {
		owner := p.pool.Named(record.Backend)
		return record, owner != nil && !owner.Status().Stopped // an engine's responses end with it
	}
	return record, !who.keyed && !strings.HasPrefix(id, translate.ResponseIDPrefix)
}

// engineHas asks, since no engine says whether it keeps responses, and those that do lose them in a restart.
func (p *Proxy) engineHas(original *http.Request, who caller, owner, id string) bool {
	r := p.pool.Named(owner)
	if r == nil || !r.Status().Up {
		return false
	}
	ctx, cancel := context.WithTimeout(original.Context(), pool.ProbePatience)
	defer cancel()
	resp, err := r.Client().Forward(ctx, http.MethodGet, wire.Responses.Path+"/"+url.PathEscape(id), upstreamHeaders(original, who), nil)
	if err != nil {
		return false
	}
	defer resp.Body.Close()
	body, _ := io.ReadAll(io.LimitReader(resp.Body, maxHeld)) // a reply that is cut short still has its id first
	return resp.StatusCode == http.StatusOK && gjson.GetBytes(body, "id").Str == id
}

func (p *Proxy) notKept(id string) wire.Error {
	why := `If the engine keeps no responses, rekindle can, which puts their text on its disk: set keep_responses in its config, for example to "1GiB".`
	if p.options().KeepResponses > 0 {
		why = `It has not ended, or was made with "store": false or prompt_cache_retention "in_memory", ` +
			`or has been removed: by a request, for its age, or to stay within keep_responses.`
	}
	return wire.Error{Status: http.StatusNotFound, Code: "response_not_found", Message: fmt.Sprintf("There is no response %.100q. %s", id, why)}
}

// storedResponse gets, deletes or cancels a response: on its engine if that has it, and else among those that rekindle keeps.
func (p *Proxy) storedResponse(c echo.Context, who caller) error {
	r, id := c.Request(), c.Param("id")
	if strings.ContainsAny(id, `/\%`) || strings.Trim(id, ".") == "" { // these could lead to another of the engine's routes
		return echo.ErrNotFound
	}
	record, mayAsk := p.lookUp(who, id)
	if r.Method == http.MethodDelete && (record.Response != nil || strings.HasPrefix(id, translate.ResponseIDPrefix)) {
		if err := p.responses.Delete(who.tenant, id); err != nil {
			return err
		}
	}
	switch {
	case mayAsk && (record.Response == nil || p.engineHas(r, who, record.Backend, id)):
		return p.askEngine(c, who, record.Backend, id)
	case record.Response == nil:
		return p.notKept(id)
	case r.Method == http.MethodDelete:
		return c.JSON(http.StatusOK, map[string]any{"id": id, "object": "response", "deleted": true})
	case r.Method == http.MethodPost:
		return wire.Error{Status: http.StatusBadRequest, Code: "not_cancellable", Message: "This response has ended, so it cannot be cancelled. To stop one that is running, close its connection."}
	case c.QueryParam("stream") == "true":
		return wire.Error{Status: http.StatusBadRequest, Code: "unsupported_value", Param: "stream", Message: "stream: rekindle keeps a response without its events. Ask for it whole."}
	}
	return c.JSONBlob(http.StatusOK, record.Response)
}

// askEngine relays a request about a response, unless the engine has no such response or no such route.
func (p *Proxy) askEngine(c echo.Context, who caller, owner, id string) error {
	r := c.Request()
	if guest := guestOf(r); guest != "" {
		owner = guest
	}
	if owner == "" && len(p.pool.Among("")) > 1 { // each of their responses would have a record
		return p.notKept(id)
	}
	if owner == "" && p.pool.AnyOnDemand() && !p.pool.AnyUp() { // its responses have ended with it
		return p.notKept(id)
	}
	return p.pool.FailOver(r.Context(), pool.Query{Only: owner, Passive: true}, func(ctx context.Context, on *pool.Lease, _ func() bool) error {
		resp, err := send(ctx, on, r, upstreamHeaders(r, who), nil)
		if err != nil {
			return err
		}
		defer resp.Body.Close()
		noSuchMethod := resp.StatusCode == http.StatusMethodNotAllowed || resp.StatusCode == http.StatusNotImplemented
		if resp.StatusCode == http.StatusNotFound || noSuchMethod && !p.engineHas(r, who, on.Name(), id) {
			return p.notKept(id)
		}
		newDownstream(c.Response()).copy(resp)
		return nil
	})
}
