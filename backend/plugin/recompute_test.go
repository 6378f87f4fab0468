package plugin

import (
	"errors"
	"slices"
	"testing"

	"rekindle/backend"
	"rekindle/cache"
)

func TestARecomputationHasItsOldPlacesAndReachesNoOtherModel(t *testing.T) {
	b := newBed(t, bedOptions{})
	b.connect("earlier release", b.adapter.url)
	equal(t, "the recomputers of a plugin that lacks the errand", len(b.adapter.Recomputers()), 0)
	p := b.announce("boot", announcement{Backend: b.adapter.url, Fingerprints: []string{testFingerprint}, Ahead: stopsOnAsk, Recomputes: true})
	recomputer := b.adapter.Recomputers()[0]
	job := backend.Recomputation{ID: "id", Outdated: cache.Outdated{Tenant: "a", Salt: "s", Tokens: prompt(1, 20), Lasting: []int{100}, Passing: []int{300}}}

	for _, c := range []struct {
		fingerprint, variant string
		saved                int
	}{{"loaded meanwhile", "", 0}, {testFingerprint, "an adapter", 0}, {testFingerprint, "", 20}} {
		b.dialect.onErrand = func(ticket Ticket, tokens []int32) {
			equal(t, "the ticket's salt", ticket.Salt, backend.EngineSalt("a", "s"))
			call := func(op string) message {
				m := about(op, ticket.ID)
				m.Fingerprint, m.Variant = c.fingerprint, c.variant
				return m
			}
			_, saved := p.save(call("save"), tokens)
			equal(t, "the blocks saved", saved, c.saved)
			equal(t, "wanted", p.call(message{Op: "progress", ID: ticket.ID, Tokens: 16}, nil).Wanted, c.saved > 0)
			if got := p.call(call("places"), tokens).Places; c.saved > 0 && !slices.Equal(got, []place{{100, true}, {300, false}, {320, false}}) {
				t.Errorf("got the places %v", got)
			}
		}
		_, err := recomputer.Compute(t.Context(), job)
		equal(t, "to be tried again", errors.Is(err, backend.ErrNotIdle), c.saved == 0)
	}
	chain := cache.Chain{Namespace: cache.Namespace{Fingerprint: recomputer.Fingerprint, Tenant: "a", Salt: "s"}, BlockTokens: testBlockTokens, Tokens: job.Tokens}
	equal(t, "the tokens stored for the tenant", b.store.Match(chain).Tokens, len(job.Tokens))
}
