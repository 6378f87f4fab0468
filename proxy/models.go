package proxy

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"slices"

	"github.com/labstack/echo/v4"
	"github.com/tidwall/gjson"

	"rekindle/backend"
	"rekindle/proxy/wire"
)

// anyModel, as a key of a backend's models, catches the names that no other key does.
const anyModel = "*"

// engineModel is the engine's name for a model that a client named.
func (r *replica) engineModel(model string) string {
	names := r.Config().Models
	if name, ok := names[model]; ok {
		return name
	}
	if name, ok := names[anyModel]; ok && !lists(r.status(), model) {
		return name
	}
	return model
}

func lists(status backend.Status, model string) bool {
	return slices.ContainsFunc(status.Models, func(entry gjson.Result) bool { return entry.Get("id").Str == model })
}

// replicasFor returns the backends that name the model. A name that none has
// goes to those that accept any; to all, if they serve the same model, since
// many engines ignore the name and the rest have their own error for it.
func replicasFor(all []*replica, model string) ([]*replica, error) {
	if len(all) == 1 {
		return all, nil
	}
	var named, open, loading []*replica
	var first *backend.Status // of those that list their models
	alike := true
	for _, r := range all {
		_, mapped := r.Config().Models[model]
		_, catchAll := r.Config().Models[anyModel]
		status := r.status()
		switch {
		case mapped || lists(status, model):
			named = append(named, r)
		case catchAll:
			open = append(open, r)
		case len(status.Models) == 0:
			if open = append(open, r); status.Starting && !status.Up {
				loading = append(loading, r)
			}
		}
		if len(status.Models) > 0 {
			first = cmp.Or(first, &status)
			alike = alike && sameModel(*first, status)
		}
	}
	switch {
	case len(named) > 0:
		return named, nil
	case model == "":
		return all, nil
	case len(loading) > 0 && len(loading) == len(open) && first != nil:
		return loading, nil // one of these may have it, and another model must not answer in its place
	case alike:
		return all, nil
	case len(open) > 0:
		return open, nil
	}
	return nil, modelNotFound(model)
}

// sameModel takes equal weights as the same, whatever their files are called.
func sameModel(a, b backend.Status) bool {
	return lists(a, b.Models[0].Get("id").Str) || a.Identity.Fingerprint != "" && a.Identity.Fingerprint == b.Identity.Fingerprint
}

func modelNotFound(model string) error {
	return wire.Error{Status: http.StatusNotFound, Code: "model_not_found", Message: fmt.Sprintf("No backend serves the model %.200q. GET /v1/models lists those that are served.", model)}
}

// models merges the lists of the backends that are up, with the names that the config adds.
func (p *Proxy) models(c echo.Context) ([]json.RawMessage, error) {
	r, err := p.pool.acquire(c.Request().Context(), want{})
	if err == nil {
		r.release()
	} else if !errors.Is(err, errOverloaded) { // the list takes no engine's time
		return nil, err
	}
	p.pool.probe(c.Request().Context(), briefProbe)
	entries, seen := []json.RawMessage{}, map[string]bool{anyModel: true}
	add := func(id string, entry []byte) {
		if !seen[id] && json.Valid(entry) {
			entries, seen[id] = append(entries, entry), true
		}
	}
	for _, r := range p.pool.all() {
		status := r.status()
		if !status.Up {
			continue
		}
		for _, id := range slices.Sorted(maps.Keys(r.Config().Models)) {
			entry, _ := json.Marshal(map[string]any{"id": id, "object": "model", "created": 0, "owned_by": "rekindle"}) // plain data
			add(id, entry)
		}
		for _, entry := range status.Models {
			add(entry.Get("id").Str, []byte(entry.Raw))
		}
	}
	return entries, nil
}

// soleEngine reports whether there is nothing to merge, so that the engine's own answer can go out unchanged.
func (p *Proxy) soleEngine() bool {
	all := p.pool.all()
	return len(all) == 1 && len(all[0].Config().Models) == 0
}

func (p *Proxy) listModels(c echo.Context, who caller) error {
	if p.soleEngine() {
		if err := p.pass(c, who); !errors.Is(err, errOverloaded) {
			return err
		}
	}
	entries, err := p.models(c)
	if err != nil {
		return err
	}
	return c.JSON(http.StatusOK, map[string]any{"object": "list", "data": entries})
}

// describeModel answers from the list, because few engines have this route.
func (p *Proxy) describeModel(c echo.Context, _ caller) error {
	entries, err := p.models(c)
	if err != nil {
		return err
	}
	id, err := url.PathUnescape(c.Param("*"))
	for _, entry := range entries {
		if err == nil && gjson.GetBytes(entry, "id").Str == id {
			return c.JSONBlob(http.StatusOK, entry)
		}
	}
	return modelNotFound(id)
}
