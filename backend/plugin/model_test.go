package plugin

import (
	"bytes"
	"testing"

	"rekindle/backend"
	"rekindle/cache"
)

func TestKVOutlivesAPluginsOwnFingerprintOnlyUnderAKnownIdentity(t *testing.T) {
	b := newBed(t, bedOptions{})
	identity := func(weights string, known bool) cache.Model {
		return cache.Model{Known: known, Traits: map[string]string{"weights": weights}}
	}
	b.serve(b.connect("a release", b.adapter.url), backend.Request{}, prompt(0, 4))
	upgraded := b.announce("upgraded", announcement{Backend: b.adapter.url, Fingerprints: []string{testFingerprint}, Identity: identity("#1", true)})
	b.serve(upgraded, backend.Request{}, prompt(1000, 4))

	for name, c := range map[string]struct {
		identity cache.Model
		want     int
	}{
		"another device": {identity("#1", true), 4 * testBlockTokens},
		"other weights":  {identity("#2", true), 0},
		"not known":      {identity("#1", false), 0},
	} {
		p := b.announce(name, announcement{Backend: b.adapter.url, Fingerprints: []string{name, name}, Identity: c.identity})
		for _, first := range []int32{0, 1000} {
			call := about("match", b.begin(backend.Request{}).ticket.ID)
			call.Fingerprint, call.Blocks = name, true
			equal(t, name, p.call(call, prompt(first, 4)).Tokens, c.want)
			if call.Op, call.First = "load", 3; c.want > 0 {
				_ = p.send(call, tokenBytes(prompt(first, 4)))
				if _, body := p.next(); !bytes.Equal(body, payload(3)) {
					t.Errorf("%s: the last block has other bytes", name)
				}
				p.next()
			}
		}
	}
}
