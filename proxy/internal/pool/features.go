package pool

import (
	"time"

	"github.com/cespare/xxhash/v2"

	"rekindle/internal/translate"
	"rekindle/proxy/wire"
)

// This file remembers what each run of an engine was found to have: which APIs, and which features of a chat.

// Translates reports whether requests of an API go to the engine as chat: by choice, or since this run was found to lack the route.
func (r *Replica) Translates(api *wire.Format) bool {
	if !api.Optional {
		return false
	}
	status := r.Status()
	chosen := status.Engine.Translation.ByDefault
	if configured := r.Config().Translate; configured != nil {
		chosen = *configured
	}
	run, known := r.lacking.Load(api)
	return chosen || status.Engine.Translation.Always || known && run == status.Identity.Run
}

// KeepsOwnRoutes reports whether translation is only the default, so that what chat cannot express may still go to the engine's own route.
func (r *Replica) KeepsOwnRoutes() bool {
	return r.Status().Engine.Translation.ByDefault && r.Config().Translate == nil
}

// NoteLacks records that this run of the engine does not have an API.
func (r *Replica) NoteLacks(api *wire.Format) { r.lacking.Store(api, r.Status().Identity.Run) }

// Verdict is what a probe found out about a feature.
type Verdict uint8

// The verdicts.
const (
	Unprobed  Verdict = iota
	Uncounted         // the engine has no route that counts a chat, so a probe would cost it a completion
	Taken
	Lacked
)

// verdictLife bounds the harm of a wrong verdict, and of a server that changes its model without telling.
const verdictLife = 10 * time.Minute

// verdictKey has a hash of the model's name, which a client chooses and may make as long as it likes.
type verdictKey struct {
	run     string
	model   uint64
	feature translate.Feature
}

type datedVerdict struct {
	Verdict
	at time.Time
}

func (r *Replica) verdictKey(model string, f translate.Feature) verdictKey {
	return verdictKey{r.Status().Identity.Run, xxhash.Sum64String(model), f}
}

// Verdict says what is known of a feature for one of the engine's models.
func (r *Replica) Verdict(model string, f translate.Feature) Verdict {
	if v := r.verdicts.Get(r.verdictKey(model, f)); time.Since(v.at) < verdictLife {
		return v.Verdict
	}
	return Unprobed
}

// NoteVerdict records a probe's result for this run of the engine.
func (r *Replica) NoteVerdict(model string, f translate.Feature, v Verdict) {
	r.verdicts.Put(r.verdictKey(model, f), datedVerdict{v, time.Now()})
}
