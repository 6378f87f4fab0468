package proxy

import (
	"context"
	"encoding/json"
	"errors"
	"maps"
	"net/http"
	"net/url"
	"slices"

	"github.com/labstack/echo/v4"
	"github.com/tidwall/gjson"
	"github.com/tidwall/sjson"

	"rekindle/backend/supervise"
	"rekindle/proxy/internal/pool"
)

// models merges the lists of the backends that are up, with the names that the config adds.
// An on-demand backend gives only the config's, so that the list is the same whichever engine runs.
func (p *Proxy) models(ctx context.Context) ([]json.RawMessage, error) {
	if !p.pool.AnyOnDemand() {
		if err := p.pool.AwaitAny(ctx); err != nil {
			return nil, err
		}
	}
	p.pool.Probe(ctx, pool.BriefProbe)
	entries, seen := []json.RawMessage{}, map[string]bool{pool.AnyModel: true}
	add := func(id string, entry []byte) {
		if !seen[id] && json.Valid(entry) {
			entries, seen[id] = append(entries, entry), true
		}
	}
	for _, r := range p.pool.Among("") {
		status, names := r.Status(), r.Config().Models
		ids := slices.Sorted(maps.Keys(names))
		if !r.OnDemand() && !status.Up {
			continue
		}
		if r.OnDemand() && len(ids) == 1 && ids[0] == pool.AnyModel {
			ids[0] = names[pool.AnyModel]
		}
		for _, id := range ids {
			add(id, aliasEntry(r, status.Models, id))
		}
		if r.OnDemand() {
			continue
		}
		for _, entry := range status.Models {
			add(entry.Get("id").Str, []byte(entry.Raw))
		}
	}
	return entries, nil
}

// aliasEntry lists a name from the config with all that the engine says of its model. Agents read the context size from it.
func aliasEntry(r *pool.Replica, listed []gjson.Result, alias string) []byte {
	name, entry := r.EngineModel(alias), []byte("{}")
	at := slices.IndexFunc(listed, func(entry gjson.Result) bool {
		return entry.Get("id").Str == name || slices.ContainsFunc(entry.Get("aliases").Array(), func(other gjson.Result) bool { return other.Str == name })
	})
	if len(listed) == 1 { // many engines take any name for their one model
		at = 0
	}
	switch {
	case at < 0 || !listed[at].IsObject():
	case r.OnDemand():
		entry = supervise.LastingFacts(listed[at])
	default:
		entry = []byte(listed[at].Raw)
	}
	entry, _ = sjson.SetBytes(entry, "id", alias) // the paths are valid
	entry, _ = sjson.SetBytes(entry, "object", "model")
	entry, _ = sjson.SetBytes(entry, "created", 0)
	entry, _ = sjson.SetBytes(entry, "owned_by", "rekindle")
	return entry
}

// soleEngine reports whether there is nothing to merge, so that the engine's own answer can go out unchanged.
func (p *Proxy) soleEngine() bool {
	all := p.pool.Among("")
	return len(all) == 1 && len(all[0].Config().Models) == 0
}

func (p *Proxy) listModels(c echo.Context, who caller) error {
	if p.soleEngine() {
		if err := p.pass(c, who); !errors.Is(err, pool.ErrOverloaded) {
			return err
		}
	}
	entries, err := p.models(c.Request().Context())
	if err != nil {
		return err
	}
	return c.JSON(http.StatusOK, map[string]any{"object": "list", "data": entries})
}

// describeModel answers from the list, because few engines have this route. Any other name is an alias if the config has "*".
func (p *Proxy) describeModel(c echo.Context, _ caller) error {
	entries, err := p.models(c.Request().Context())
	if err != nil {
		return err
	}
	id, err := url.PathUnescape(c.Param("*"))
	for _, entry := range entries {
		if err == nil && gjson.GetBytes(entry, "id").Str == id {
			return c.JSONBlob(http.StatusOK, entry)
		}
	}
	for _, r := range p.pool.Among("") {
		if _, takesAny := r.Config().Models[pool.AnyModel]; takesAny && err == nil && id != "" {
			return c.JSONBlob(http.StatusOK, aliasEntry(r, r.Status().Models, id))
		}
	}
	return pool.ModelNotFound(id)
}
