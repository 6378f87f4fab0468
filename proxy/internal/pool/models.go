package pool

import (
	"fmt"
	"maps"
	"net/http"
	"slices"

	"github.com/tidwall/gjson"

	"rekindle/backend"
	"rekindle/proxy/wire"
)

// AnyModel, as a key of a backend's models, catches the names that no other key does.
const AnyModel = "*"

// EngineModel is the engine's name for a model that a client named.
func (r *Replica) EngineModel(model string) string {
	names := r.Config().Models
	if name, ok := names[model]; ok {
		return name
	}
	if name, ok := names[AnyModel]; ok && !lists(r.Status(), model) {
		return name
	}
	return model
}

func lists(status backend.Status, model string) bool {
	return slices.ContainsFunc(status.Models, func(entry gjson.Result) bool { return entry.Get("id").Str == model })
}

// replicasFor returns the backends that may answer for a model, whether they are up or not.
func replicasFor(all []*Replica, model string) ([]*Replica, error) {
	if len(all) == 1 || model == "" {
		return all, nil
	}
	var named, unseen, takeAny []*Replica
	var listed []backend.Status
	unlisted := 0
	for _, r := range all {
		names, status := r.Config().Models, r.Status()
		_, mapped := names[model]
		_, catchAll := names[AnyModel]
		noList := len(status.Models) == 0
		neverUp := noList && !status.Up && status.Identity == backend.Identity{}
		switch {
		case mapped || lists(status, model) || neverUp && slices.Contains(slices.Collect(maps.Values(names)), model):
			named = append(named, r)
		case catchAll:
			takeAny = append(takeAny, r)
		case neverUp && (len(names) == 0 || status.Starting), status.Recalled && status.Starting:
			unseen = append(unseen, r)
		case neverUp: // the config says which models it has
		case noList:
			takeAny = append(takeAny, r)
		}
		if !noList {
			listed = append(listed, status)
		} else if !neverUp || catchAll {
			unlisted++
		}
	}
	switch {
	case len(named) > 0:
		return named, nil
	case len(listed) == 0:
		return all, nil
	case len(unseen) > 0:
		return unseen, nil // the model may be theirs, and another must not answer in its place
	case unlisted == 0 && oneModel(listed):
		return all, nil // many engines ignore the name, and the rest have their own error for it
	case len(takeAny) > 0:
		return takeAny, nil
	}
	return nil, ModelNotFound(model)
}

// oneModel takes equal weights as the same model, whatever their files are called.
func oneModel(listed []backend.Status) bool {
	first := listed[0]
	return !slices.ContainsFunc(listed, func(other backend.Status) bool {
		sameWeights := first.Identity.Fingerprint != "" && first.Identity.Fingerprint == other.Identity.Fingerprint
		return !sameWeights && !lists(first, other.Models[0].Get("id").Str)
	})
}

// ModelNotFound is the answer to a request for a model that no backend has.
func ModelNotFound(model string) error {
	return wire.Error{Status: http.StatusNotFound, Code: "model_not_found", Message: fmt.Sprintf(
		"No backend serves the model %.200q. GET /v1/models lists those that are served.", model)}
}
