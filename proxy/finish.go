package proxy

import (
	"net/http"
	"time"

	"rekindle/backend"
	"rekindle/cache"
	"rekindle/proxy/miss"
	"rekindle/proxy/route"
	"rekindle/proxy/stats"
	"rekindle/proxy/wire"
)

// ending is how a request ends, before the client has been told.
type ending struct {
	status  int
	outcome stats.Outcome
	send    func() // writes the reply's last bytes
}

// breakConnection is the ending of a reply that is not whole, so that no client can take it for one.
func breakConnection() { panic(http.ErrAbortHandler) }

// finish is where every request ends, once. The client gets the end last, so that
// whoever has a whole reply finds its request in /stats and its save pending.
func (x *exchange) finish(end ending) {
	x.account(end.status, end.outcome)
	end.send()
}

// account lets the request's save begin, and then classifies and records it.
func (x *exchange) account(status int, outcome stats.Outcome) {
	x.finished, x.record.Status, x.record.Outcome = true, status, outcome
	store, reply, active := x.proxy.store, x.reader.Reply, x.active
	defer store.History().AfterCommit(store.ReserveSave())
	counts := backend.Outcome{
		Complete: outcome == stats.OK, Prefill: reply.Prefill, Recomputed: reply.Recomputed,
		PromptTokens: reply.PromptTokens, CachedTokens: reply.CachedTokens, CompletionTokens: reply.CompletionTokens,
	}
	reuse, identity := x.leaveEngine(counts)
	if reuse.Cached > 0 {
		reply.CachedTokens, x.reader.CachedTokens = reuse.Cached, reuse.Cached
	}
	x.classify(reply, reuse, identity)
	x.setTimings(reuse)
	if outcome == stats.OK || x.chunks > 0 { // the engine has been through the prompt
		x.remember(active, reuse, identity)
	}
	x.endTurn(counts, identity)
	if !x.warming {
		x.proxy.publish(&x.record)
	}
}

func (x *exchange) classify(reply wire.Reply, reuse backend.Reuse, identity backend.Identity) {
	rec := &x.record
	if r := x.request; r != nil {
		rec.Model, rec.Stream, rec.Hashes, rec.NoStore = r.Model, r.Stream, r.Hashes, r.NoStore
		// A message may quote the prompt.
		if rec.Error != "" && (r.NoStore || r.Salt != "") {
			rec.Error = "Only its client got the message, since the request asked for privacy with cache_salt or prompt_cache_retention."
		}
	}
	if rec.Error != "" && x.proxy.store.Purged(rec.ID) {
		rec.Error = stats.PurgedMessage
	}
	if x.lease != nil {
		rec.Backend, rec.ServedModel = x.lease.Name(), x.proxy.servedModel(x.lease.Replica, rec.Model, identity.Fingerprint)
	}
	rec.PromptTokens, rec.CachedTokens, rec.CompletionTokens = max(reply.PromptTokens, 0), max(reply.CachedTokens, 0), max(reply.CompletionTokens, 0)
	rec.State, rec.Source = stats.Classify(stats.Evidence{
		PromptTokens: reply.PromptTokens, CachedTokens: reply.CachedTokens, RestoredTokens: reuse.Restored, EarlierRun: x.servedByEarlierRun(identity),
	})
	rec.Restore = stats.Millis(reuse.Took)
	if rec.Source == stats.Disk {
		rec.RestoredTokens = min(reuse.Restored, reply.CachedTokens)
		rec.HeldTokens = min(reuse.Held, rec.RestoredTokens)
	}
}

// remember explains any miss, and tells the store and the router where the prompt now is.
func (x *exchange) remember(active backend.ActiveRequest, reuse backend.Reuse, identity backend.Identity) {
	store, rec, reply := x.proxy.store, &x.record, x.reader.Reply
	record := &cache.PrefixRecord{
		Backend: rec.Backend, Run: identity.Run, Fingerprint: identity.Fingerprint,
		Tenant: rec.Tenant, At: time.Now(), Hashes: rec.Hashes, Volatile: rec.NoStore,
	}
	x.releasePrompt()
	x.explainMiss(record, active, reuse)
	x.noteRecomputedUse(active, identity)
	if !store.Purged(rec.ID) {
		store.History().Record(record)
	}
	x.lease.Ticket.Done(record.At, route.Outcome{
		PromptTokens: reply.PromptTokens, CachedTokens: reply.CachedTokens, RestoredTokens: reuse.Restored, Restore: reuse.Took,
	})
}

func (p *Proxy) publish(rec *stats.Request) {
	p.exporter.Observe(rec, p.recorder.Record(rec))
	for _, observe := range p.options().Observers {
		observe(rec)
	}
	logRequest(p.log, rec)
}

// releasePrompt keeps only the prompt's hashes. No attempt may follow it.
func (x *exchange) releasePrompt() {
	if x.outline == nil {
		x.outline = miss.NewOutline(x.request, x.lastServed)
		x.turn.KeepPrompt(x.request.Body)
		x.request.Release()
		x.fitter = fitter{}
		x.memory.release()
	}
}

func (x *exchange) servedByEarlierRun(now backend.Identity) bool {
	if now.Run == "" || len(x.lastServed) == 0 {
		return false
	}
	cuts, bytes := x.request.Hashes, 0
	for i, s := range x.lastServed {
		if s.Backend == x.record.Backend && s.Fingerprint == now.Fingerprint && s.Run != now.Run && s.Run != "" {
			bytes += cuts[i].Bytes - cache.PrefixBytes(cuts[:i])
		}
	}
	return bytes > 0 && 2*bytes >= cache.PrefixBytes(cuts)
}
