package cache

import (
	"bytes"
	"slices"
	"strconv"
	"testing"
	"time"
)

// upgrade is a store whose one backend changes its KV type.
type upgrade struct {
	*testing.T
	store *Store
	now   Model
}

func newUpgrade(t *testing.T, opts Options) *upgrade {
	u := &upgrade{T: t, store: open(t, opts)}
	u.runWith("f16", "lineage")
	return u
}

func (u *upgrade) runWith(kvType, lineage string) {
	u.now = u.store.NoteModel("backend", kvType+lineage, Model{
		Engine: "engine", Label: kvType, Known: true, Fingerprints: []string{"own"}, Tokenizer: "tokenizer", Lineage: lineage,
		Traits: map[string]string{"KV type": kvType, "weights": lineage},
	})
}

func (u *upgrade) prompt(seed, tokens int) prompt {
	p := newPrompt(seed, tokens, 1000)
	p.Namespace.Fingerprint, p.Namespace.Label = u.now.Fingerprint(), u.now.Label
	return p
}

// ask stores a prompt as the first request of a conversation.
func (u *upgrade) ask(id string, p prompt) prompt {
	u.store.NotePrompt(id, p.Chain, true)
	must(u, u.store.Save(ForRequest(ctx, id), p.Chain, p.block))
	return p
}

func (u *upgrade) outdated() []Outdated {
	return u.store.Outdated(u.now, func(ns Namespace) bool { return ns.Variant() == "" })
}

func (u *upgrade) wantOutdated(want ...prompt) []Outdated {
	u.Helper()
	got := u.outdated()
	if !slices.EqualFunc(got, want, func(o Outdated, p prompt) bool {
		return slices.Equal(o.Tokens, p.Tokens) && o.Tenant == p.Namespace.Tenant && o.Salt == p.Namespace.Salt
	}) {
		u.Fatalf("got %d outdated prompts, want %d: %.400v", len(got), len(want), got)
	}
	return got
}

// compute does an engine's part, in blocks of another length and with a snapshot where the old KV had none.
func (u *upgrade) compute(r *Recomputation) prompt {
	p, began := u.prompt(0, 0), time.Now()
	p.Tokens, p.BlockTokens, p.Namespace.Tenant, p.Namespace.Salt = r.Tokens, 7, r.Tenant, r.Salt
	u.store.NotePrompt(r.ID, p.Chain, true)
	state := p.kv(0, 10)
	must(u, u.store.SaveSnapshot(ForRequest(ctx, r.ID), p.First(10), int64(len(state)), bytes.NewReader(state)))
	must(u, u.store.Save(ForRequest(ctx, r.ID), p.Chain, p.block))
	r.Worked(began)
	return p
}

func (u *upgrade) recompute(o Outdated) prompt {
	u.Helper()
	r := o.Begin(ctx)
	defer r.Close(ctx)
	p := u.compute(r)
	must(u, r.Finish(ctx))
	return p
}

func TestOutdatedHasPinsFirstAndThenEachTenantsLatest(t *testing.T) {
	u := newUpgrade(t, Options{})
	pinned := u.prompt(1, 100).save(t, u.store)
	must(t, u.store.Pin(ctx, "team", pinned.Chain))
	other, older, salted := u.ask("1", u.prompt(2, 100).of("b")), u.ask("2", u.prompt(3, 100)), u.prompt(4, 100)
	salted.Namespace.Salt = "salt"
	u.ask("3", salted)
	adapted := u.prompt(5, 100)
	adapted.Namespace = adapted.Namespace.WithVariant("lora")
	u.ask("4", adapted)
	pictured := u.ask("5", u.prompt(6, 100).cut(80, -5, -6, 7))
	u.wantOutdated()

	u.runWith("q8_0", "lineage")
	if got := u.wantOutdated(pinned, pictured.cut(80), other, salted, older); got[0].Pin != "team" || got[1].Changes != "KV type f16 → q8_0" {
		t.Errorf("got the pin %q and the changes %q", got[0].Pin, got[1].Changes)
	}
	u.runWith("f16", "another model with the same tokenizer")
	u.wantOutdated()
}

func TestAConversationIsListedOnceWithItsSnapshots(t *testing.T) {
	u := newUpgrade(t, Options{})
	whole := u.prompt(1, 300)
	u.ask("1", whole.cut(100, u.prompt(2, 100).Tokens...)) // a reply that the client did not send back
	u.ask("1", whole)
	whole.cut(70).snapshot(t, u.store)
	passing := whole.cut(290)
	passing.Namespace = passing.Namespace.ForTurns()
	passing.snapshot(t, u.store)
	u.runWith("q8_0", "lineage")
	if got := u.wantOutdated(whole)[0]; !slices.Equal(got.Lasting, []int{70}) || !slices.Equal(got.Passing, []int{290}) {
		t.Errorf("got snapshots at %v and %v", got.Lasting, got.Passing)
	}
}

func TestAPinMovesToItsNewKVThoughBothDoNotFitTheStore(t *testing.T) {
	u := newUpgrade(t, Options{MaxSize: 4 << 20})
	a, b := u.prompt(1, 1000).save(t, u.store), u.prompt(2, 64).save(t, u.store)
	must(t, u.store.Pin(ctx, "team", a.Chain, b.Chain))
	u.runWith("q8_0", "lineage")
	for _, o := range u.wantOutdated(a, b) {
		u.recompute(o)
	}
	u.store = reopen(t, u.store)
	u.wantOutdated()
	if pins, err := u.store.ListPins(ctx); err != nil || len(pins) != 1 || pins[0].State != PinReady || pins[0].Fingerprint != u.now.Fingerprint() {
		t.Errorf("got %+v, %v", pins, err)
	}
}

func TestAPinThatIsRemovedDuringTheWorkStaysRemoved(t *testing.T) {
	u := newUpgrade(t, Options{})
	must(t, u.store.Pin(ctx, "team", u.prompt(1, 100).save(t, u.store).Chain))
	u.runWith("q8_0", "lineage")
	r := u.outdated()[0].Begin(ctx)
	u.compute(r)
	must(t, u.store.Unpin(ctx, "team"))
	if must(t, r.Finish(ctx)); r.Wanted() || len(u.store.Pins()) > 0 {
		t.Errorf("wanted: %v, pins: %v", r.Wanted(), u.store.Pins())
	}
}

func TestNoPurgeIsUndoneByARecomputation(t *testing.T) {
	tenant := "a"
	purges := map[string]func(*upgrade) error{
		"conversation": func(u *upgrade) error { _, err := u.store.PurgeConversation(ctx, "1"); return err },
		"tenant":       func(u *upgrade) error { return u.store.Purge(ctx, &tenant) },
		"all":          func(u *upgrade) error { return u.store.Purge(ctx, nil) },
		"new model":    func(u *upgrade) error { _, err := u.store.PurgeModel(ctx, "q8_0"); return err },
	}
	for name, purge := range purges {
		for stage, when := range []string{"after the listing", "during the work", "after the work"} {
			t.Run(name+" "+when, func(t *testing.T) {
				u := newUpgrade(t, Options{})
				old := u.ask("1", u.prompt(1, 100).of(tenant))
				u.runWith("q8_0", "lineage")
				u.prompt(9, 8).save(t, u.store)
				at := func(now int) {
					if now == stage {
						must(t, purge(u))
					}
				}
				o := u.wantOutdated(old)[0]
				at(0)
				r := o.Begin(ctx)
				at(1)
				p := u.compute(r)
				at(2)
				if r.Wanted() || r.Finish(ctx) == nil {
					t.Error("the work goes on")
				}
				p.expect(t, u.store, 0)
				p.expectSnapshot(t, u.store, 0)
				u.store = reopen(t, u.store)
				u.wantOutdated()
			})
		}
	}
}

func TestRecomputingStopsWhileNothingOfItIsUsed(t *testing.T) {
	u := newUpgrade(t, Options{})
	for i := range recomputeCredit + 3 {
		u.ask(strconv.Itoa(i), u.prompt(i+1, 64))
	}
	u.runWith("q8_0", "lineage")
	for u.store.RecomputeCredit(u.now) > 0 {
		u.recompute(u.outdated()[0])
	}
	u.store = reopen(t, u.store)
	version := u.store.OutdatedVersion()
	if left, credit := len(u.outdated()), u.store.RecomputeCredit(u.now); left != 3 || credit != 0 {
		t.Fatalf("after a restart, %d are left and the credit is %d", left, credit)
	}
	u.store.NoteRecomputedUsed(u.now)
	if credit := u.store.RecomputeCredit(u.now); credit != 2 || u.store.OutdatedVersion() == version {
		t.Errorf("a use gave a credit of %d, or no new version", credit)
	}
	if u.outdated()[0].Begin(ctx).Worked(time.Now().Add(-3 * timePerCredit)) {
		t.Error("a long conversation may go on beyond the credit")
	}
	if u.store.RecomputeImported(); u.store.RecomputeCredit(u.now) != recomputeCredit {
		t.Error("an import has no credit")
	}
}

func TestWhatWasOnlyRecomputedIsNotCarriedThroughTheNextChange(t *testing.T) {
	u := newUpgrade(t, Options{})
	u.ask("1", u.prompt(1, 100))
	u.ask("2", u.prompt(2, 100))
	u.runWith("q8_0", "lineage")
	listed := u.outdated()
	used, _ := u.recompute(listed[0]), u.recompute(listed[1])
	time.Sleep(20 * time.Millisecond) // some clocks tick no faster
	u.ask("2", used)
	_, err := u.store.PurgeModel(ctx, "f16")
	must(t, err)
	u.runWith("q4_0", "lineage")
	u.wantOutdated(used)
}
