package proxy

import (
	"errors"

	"rekindle/backend"
	"rekindle/cache"
	"rekindle/internal/translate"
	"rekindle/proxy/miss"
	"rekindle/proxy/stats"
	"rekindle/proxy/wire"
)

// This file tells the figures how a request stands, why it missed and why it failed.

// announce lists the request as running.
func (x *exchange) announce() {
	rec := &x.record
	x.proxy.recorder.Start(stats.Running{ID: rec.ID, Time: rec.Time, Tenant: rec.Tenant, API: rec.API, Model: x.request.Model, Stream: x.request.Stream})
}

func (x *exchange) advance(to stats.Phase) { x.proxy.recorder.Advance(x.record.ID, x.lease.Name(), to) }

// explainMiss completes the request's record and its prefix record, which is not yet in the history.
func (x *exchange) explainMiss(record *cache.PrefixRecord, active backend.ActiveRequest, reuse backend.Reuse) {
	p, rec, reply := x.proxy, &x.record, x.reader.Reply
	storage := miss.Storage{Off: p.whyNotSaving(x.lease.Adapter()) != "", QuotaFull: quotaIsFull(p.store.Usage()[rec.Tenant])}
	storage.Fits = p.store.Fits
	if n := len(x.lastServed); n > 0 {
		storage.Evicted, storage.Refused = p.store.Evicted(x.lastServed[n-1]), p.store.Refused(x.lastServed[n-1])
		storage.Snapshots, storage.DiskFull = reuse.Snapshots, storage.Evicted && p.store.DiskBound()
	}
	found := miss.Diagnose(p.store.History(), miss.Served{
		Request: x.request, Arrived: x.arrived, Before: x.lastServed, Outline: x.outline,
		Record: record, PromptTokens: reply.PromptTokens, CachedTokens: reply.CachedTokens,
	}, active.PromptTokens(), storage)
	record.Note, rec.Miss = found.Note, found.Miss
	if n := len(x.lastServed); n > 0 && rec.Miss != nil && rec.Miss.Cause == stats.ModelChanged {
		change := p.store.Changes(x.lastServed[n-1].Fingerprint, record.Fingerprint)
		rec.Miss.Change = p.recomputing.WaitingFor(record.Fingerprint, &rec.Tenant).After(change)
	}
	rec.PrefilledTwice, rec.TwiceReason = found.Twice.Tokens, found.Twice.Reason
}

// quotaIsFull allows for eviction, which frees whole blocks and snapshots and so leaves some room.
func quotaIsFull(u cache.Usage) bool { return u.Quota > 0 && u.Bytes >= u.Quota-u.Quota/4 }

// explainFailure gives a failed request the message that its client got, from rekindle or from the engine.
func (x *exchange) explainFailure(err error) {
	if e, ours := errors.AsType[wire.Error](err); ours {
		x.record.Error, x.record.TenantError = e.Message, e.ForTenant
	}
}

// explainBrokenStream is explainFailure for a stream whose status had gone out.
func (x *exchange) explainBrokenStream() {
	x.record.Error = "The engine's stream broke off before the reply was whole."
	if event := x.reader.Failure; event != "" {
		_, x.record.Error = translate.EngineError([]byte(event))
	}
}
