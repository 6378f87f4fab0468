package proxy

import (
	"context"
	"encoding/json"
	"errors"
	"maps"
	"net/http"
	"net/url"
	"slices"

	"rekindle/proxy/internal/pool"

	"github.com/labstack/echo/v4"
	"github.com/tidwall/gjson"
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
	for _, r := range p.pool.All() {
		status, names := r.Status(), r.Config().Models
		ids := slices.Sorted(maps.Keys(names))
		if r.OnDemand() {
			status.Models = nil
			if len(ids) == 1 && ids[0] == pool.AnyModel {
				ids[0] = names[pool.AnyModel]
			}
		} else if !status.Up {
			continue
		}
		for _, id := range ids {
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
	all := p.pool.All()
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

// describeModel answers from the list, because few engines have this route.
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
	return pool.ModelNotFound(id)
}
