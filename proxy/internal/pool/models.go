package pool

import (
	"fmt"
	"maps"
	"net/http"
	"slices"

	"github.com/tidwall/gjson"

	"rekindle/backend"
	"rekindle/backend/supervise"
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

func lists(status supervise.Status, model string) bool {
	return slices.ContainsFunc(status.Models, func(entry gjson.Result) bool { return entry.Get("id").Str == model })
}

// replicasFor returns the backends that may answer for a model, whether they are up or not.
func replicasFor(all []*Replica, q Query) ([]*Replica, error) {
	all, model := q.among(all), q.Model
	switch {
	case q.Only != "" || q.Passive || len(all) == 1 && !all[0].OnDemand():
		return all, nil
	case model == "":
		return forNoModel(all), nil
	}
	var named, ownName, listing, unseen, takeAny []*Replica
	var listed []supervise.Status
	unlisted, onDemand := 0, false
	for _, r := range all {
		names, status := r.Config().Models, r.Status()
		_, mapped := names[model]
		_, catchAll := names[AnyModel]
		noList := len(status.Models) == 0
		neverUp := noList && !status.Up && status.Identity == backend.Identity{}
		switch {
		// Engines of a group often have one name for themselves, or list each other's models, so the config's names come first.
		case r.OnDemand() && mapped:
			named = append(named, r)
		case r.OnDemand() && slices.Contains(slices.Collect(maps.Values(names)), model):
			ownName = append(ownName, r)
		case r.OnDemand() && lists(status, model):
			listing = append(listing, r)
		case r.OnDemand() && !catchAll:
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
		if r.OnDemand() {
			onDemand = true
			continue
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
	case len(ownName) == 1:
		return ownName, nil
	case len(ownName) == 0 && len(listing) == 1:
		return listing, nil
	case len(listed) == 0 && !onDemand:
		return all, nil
	case len(unseen) > 0:
		return unseen, nil // the model may be theirs, and another must not answer in its place
	case unlisted == 0 && !onDemand && oneModel(listed):
		return all, nil // many engines ignore the name, and the rest have their own error for it
	case len(takeAny) > 0:
		return takeAny, nil
	}
	return nil, ModelNotFound(model)
}

// forNoModel returns the backends for a request that names no model. It has an engine started
// only if the config has one for any name, or if there is no other way.
func forNoModel(all []*Replica) []*Replica {
	preferences := []func(*Replica) bool{
		func(r *Replica) bool { _, catchAll := r.Config().Models[AnyModel]; return catchAll || !r.OnDemand() },
		func(r *Replica) bool { return !r.Status().Stopped },
	}
	for _, suits := range preferences {
		if found := slices.DeleteFunc(slices.Clone(all), func(r *Replica) bool { return !suits(r) }); len(found) > 0 {
			return found
		}
	}
	return all[:min(len(all), 1)]
}

// oneModel takes equal weights as the same model, whatever their files are called.
func oneModel(listed []supervise.Status) bool {
	first := listed[0]
	return !slices.ContainsFunc(listed, func(other supervise.Status) bool {
		sameWeights := first.Identity.Fingerprint != "" && first.Identity.Fingerprint == other.Identity.Fingerprint
		return !sameWeights && !lists(first, other.Models[0].Get("id").Str)
	})
}

// ModelNotFound is the answer to a request for a model that no backend has.
func ModelNotFound(model string) error {
	return wire.Error{Status: http.StatusNotFound, Code: "model_not_found", Message: fmt.Sprintf(
		"No backend serves the model %.200q. GET /v1/models lists those that are served.", model)}
}
