package plugin

import (
	"fmt"
	"testing"

	"rekindle/backend"
	"rekindle/backend/internal/snapshots"
	"rekindle/cache"
)

// saveSnapshot stores a transient snapshot at the end of tokens.
func (p *fakePlugin) saveSnapshot(id, fingerprint string, tokens []int32) {
	p.tb.Helper()
	m := about("save_snapshot", id)
	m.Fingerprint, m.Transient = fingerprint, true
	if p.call(m, tokens).Count == 1 {
		if err := p.send(message{Op: "part"}, payload(0)); err != nil {
			p.tb.Fatal(err)
		}
	}
	if reply, _ := p.next(); reply.Op != "end" {
		p.tb.Fatalf("the save ended with %+v", reply)
	}
}

func TestAPlaceStandsWhereAPromptLeavesAnEarlierOne(t *testing.T) {
	b, p := connected(t, bedOptions{})
	b.serve(p, backend.Request{}, prompt(0, 40))
	tokens := append(prompt(0, 40)[:325], prompt(5000, 20)...)
	for _, c := range []struct {
		req             backend.Request
		blocks, aligned bool
		want            string
	}{
		{backend.Request{}, true, false, "[{325 true} {644 false}]"},
		{backend.Request{}, true, true, "[{320 true} {640 false}]"},
		{backend.Request{}, false, false, "[{320 true} {644 false}]"},
		{backend.Request{Tenant: "other"}, true, false, "[{644 false}]"},
		{backend.Request{NoStore: true}, true, false, "[]"},
	} {
		active := b.begin(c.req)
		m := about("places", active.ticket.ID)
		m.Blocks, m.Aligned = c.blocks, c.aligned
		if !c.blocks {
			p.match(active, tokens, 0)
		}
		equal(t, fmt.Sprintf("%+v", c), fmt.Sprint(p.call(m, tokens).Places), c.want)
	}
}

func TestAPluginThatGivesItsSizesGetsPlacesWithinTheBudget(t *testing.T) {
	b, p := connected(t, bedOptions{})
	for _, c := range []struct {
		state, token int64
		want         string
	}{
		{0, 0, "[{4096 false} {8192 false} {11487 false} {11999 false}]"},
		{400 << 20, 0, "[{11487 false} {11999 false}]"},
		{400 << 20, 160 << 10, "[{8192 false} {11487 false} {11999 false}]"},
	} {
		m := about("places", b.begin(backend.Request{}).ticket.ID)
		m.Blocks, m.StateBytes, m.TokenBytes = true, c.state, c.token
		equal(t, fmt.Sprintf("%+v", c), fmt.Sprint(p.call(m, make([]int32, 12000)).Places), c.want)
	}
}

func TestAPluginThatGivesNoSizesGetsPlacesByThoseOfItsSaves(t *testing.T) {
	b, p := connected(t, bedOptions{})
	id, model := b.begin(backend.Request{}).ticket.ID, cache.Chain{Namespace: cache.Namespace{Fingerprint: testFingerprint}}
	p.saveSnapshot(id, testFingerprint, prompt(0, 2))
	p.save(about("save", id), prompt(0, 2))
	size, sizes := int64(len(payload(0))), &b.adapter.server.sizes
	equal(t, "the sizes", sizes.of(model), modelSize{size, size / testBlockTokens})

	sizes.note(model, modelSize{state: 400 << 20})
	equal(t, "the places", fmt.Sprint(p.call(about("places", id), make([]int32, 12000)).Places), "[{11487 false} {11999 false}]")
}

func TestAMatchEndsWhereEveryRankHasASnapshotAndTheRowsLookAhead(t *testing.T) {
	b, p := connected(t, bedOptions{})
	id, tokens := b.begin(backend.Request{}).ticket.ID, prompt(0, 8)
	for fingerprint, places := range map[string][]int{testFingerprint: {32, 64, 128}, "rank 1": {32, 96, 128}} {
		rows := about("save", id)
		rows.Fingerprint = fingerprint
		p.save(rows, tokens)
		for _, at := range places {
			p.saveSnapshot(id, fingerprint, tokens[:at])
		}
	}
	m := about("match", id)
	m.Snapshot, m.Ranks = true, []string{"rank 1"}
	equal(t, "the offer", p.call(m, tokens).Tokens, 128)
	m.Lookahead = 1
	equal(t, "the offer when the token after the last must match", p.call(m, prompt(0, 9)).Tokens, 32)
}

func TestAConversationsOlderSnapshotsAreThinned(t *testing.T) {
	b, p := connected(t, bedOptions{})
	const turns = 30
	id, tokens := b.begin(backend.Request{}).ticket.ID, prompt(0, turns)
	for turn := 1; turn <= turns; turn++ {
		p.saveSnapshot(id, testFingerprint, tokens[:turn*testBlockTokens])
	}
	eventually(t, "thinning ends", func() bool { return b.store.Counters().PendingSaves == 0 })
	kept := map[int]bool{}
	for turn := 1; turn <= turns; turn++ {
		chain := cache.Chain{Namespace: cache.Namespace{Fingerprint: testFingerprint}, BlockTokens: testBlockTokens, Tokens: tokens[:turn*testBlockTokens]}
		kept[snapshots.Find(b.store, chain).Tokens] = true
	}
	if !kept[len(tokens)] || len(kept) > turns*2/3 {
		t.Errorf("snapshots stand at %v, want the latest and few of the oldest", kept)
	}
}
