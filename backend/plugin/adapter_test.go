package plugin

import (
	"context"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"rekindle/backend"
	"rekindle/cache"
)

func run(t *testing.T, a *adapter) string {
	t.Helper()
	identity, err := a.Identify(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	return identity.Run
}

func TestEachBackendFindsItsOwnPluginOnOneSocket(t *testing.T) {
	b := newBed(t, bedOptions{})
	second, secondDialect := b.addBackend(true)
	third, thirdDialect := b.addBackend(true)
	b.connect("named", b.adapter.url+"/v1/")
	for boot, dialect := range map[string]*fakeDialect{"second": secondDialect, "third": thirdDialect} {
		p := b.connect(boot, "")
		dialect.onErrand = func(ticket Ticket, _ []int32) { p.call(message{Op: "report", ID: ticket.ID}, nil) }
	}
	equal(t, "the runs", [3]string{run(t, b.adapter), run(t, second), run(t, third)}, [3]string{"named", "second", "third"})
}

type bootDialect struct {
	*fakeDialect
	boot string
}

func (d bootDialect) Boot(context.Context) (string, error) {
	if d.boot == "" {
		return "", &backend.StatusError{Status: http.StatusNotFound}
	}
	return d.boot, nil
}

func TestAPluginThatIsFindableCostsNoEngineARequest(t *testing.T) {
	b := newBed(t, bedOptions{})
	bare, bareDialect := b.addBackend(true)
	b.dialect.onErrand = func(Ticket, []int32) { t.Error("an engine was sent a request") }
	bareDialect.onErrand = b.dialect.onErrand
	b.adapter.dialect, bare.dialect = bootDialect{b.dialect, "launched"}, bootDialect{bareDialect, ""}
	b.announce("launched", announcement{Fingerprints: []string{testFingerprint}, Findable: true})
	equal(t, "the runs", [2]string{run(t, b.adapter), run(t, bare)}, [2]string{"launched", "plain"})
	equal(t, "why the first saves nothing", b.adapter.WhyNotSaving(), "")
	equal(t, "the second names the launcher", strings.Contains(bare.WhyNotSaving(), "rekindle engine fake"), true)
}

func TestADetachedEngineGetsOnlyTheSaltAndSaysWhyNothingIsSaved(t *testing.T) {
	b := newBed(t, bedOptions{})
	b.announce("boot", announcement{Backend: b.adapter.url, Declined: "it does not generate", Detached: true})
	b.begin(backend.Request{Tenant: "a"})
	equal(t, "the ticket", b.dialect.tagged, Ticket{Salt: newTicket(cache.Namespace{Tenant: "a"}).Salt})
	equal(t, "the reason", b.adapter.WhyNotSaving(), "it does not generate")
}

func TestPrewarmingLeavesOutAdaptersAndImagesAndListsAConversationOnce(t *testing.T) {
	b, p := connected(t, bedOptions{})
	text := prompt(0, 8)
	b.serve(p, backend.Request{}, slices.Concat(text, prompt(-100, 2)))
	active := b.begin(backend.Request{})
	id := active.ticket.ID
	p.saveSnapshot(id, testFingerprint, text)
	adapted := about("save", id)
	adapted.Variant = "adapter"
	p.save(adapted, prompt(500, 8))
	var loaded [][]int32
	b.dialect.onErrand = func(ticket Ticket, tokens []int32) {
		loaded = append(loaded, tokens)
		p.call(message{Op: "report", ID: ticket.ID}, nil)
	}
	active.Finish(backend.NoCounts)
	if err := b.adapter.Prewarm(t.Context()); err != nil || len(loaded) != 1 || !slices.Equal(loaded[0], text) {
		t.Errorf("got %v and %v, want the text before the image", loaded, err)
	}
}

func TestARestartedEngineWinsOverItsLingeringWorkers(t *testing.T) {
	b := newBed(t, bedOptions{})
	for _, boot := range []string{"old", "new"} {
		p := b.connect(boot, "")
		b.dialect.onErrand = func(ticket Ticket, _ []int32) { p.call(message{Op: "report", ID: ticket.ID}, nil) }
		equal(t, "the run", run(t, b.adapter), boot)
	}
}

func TestAnEngineWithoutAPluginServesAndDoctorNamesTheFix(t *testing.T) {
	b := newBed(t, bedOptions{})
	b.connect("of another engine", "")
	active := b.begin(backend.Request{})
	active.Finish(backend.NoCounts)
	equal(t, "the run", active.Identity().Run, "plain")
	equal(t, "pending saves", b.store.Counters().PendingSaves, 0)
	if _, err := b.adapter.Check(t.Context()); err == nil || !strings.Contains(err.Error(), "rekindle engine fake") {
		t.Errorf("Check gave %v, want the launcher named", err)
	}
}

func TestDoctorNamesAPluginOfAnotherRelease(t *testing.T) {
	b := newBed(t, bedOptions{})
	equal(t, "the reply", b.dial("unix", b.socket()).call(message{Op: "hello", Version: 99}, nil).Op, "error")
	if _, err := b.adapter.Check(t.Context()); err == nil || !strings.Contains(err.Error(), "protocol 99") {
		t.Errorf("Check gave %v, want the version named", err)
	}
}

func TestOnlyThePrewarmedPrefixsFirstHitIsTheDisks(t *testing.T) {
	b, p := connected(t, bedOptions{})
	req, tokens := backend.Request{Tenant: "a"}, prompt(0, 8)
	b.serve(p, req, tokens)
	b.dialect.onErrand = func(ticket Ticket, sent []int32) {
		equal(t, "the errand has the stored tokens", slices.Equal(sent, tokens), true)
		equal(t, "its salt", ticket.Salt, newTicket(cache.Namespace{Tenant: "a"}).Salt)
		p.call(message{Op: "report", ID: ticket.ID, Tokens: p.call(about("match", ticket.ID), sent).Tokens}, nil)
	}
	if err := b.adapter.Prewarm(t.Context()); err != nil {
		t.Fatal(err)
	}
	for _, step := range []struct {
		req      backend.Request
		restored int
	}{{backend.Request{Tenant: "b"}, 0}, {req, len(tokens)}, {req, 0}} {
		active := b.begin(step.req)
		p.match(active, tokens, len(tokens))
		equal(t, "restored tokens", active.Finish(backend.NoCounts).Restored, step.restored)
	}
}

func TestPrewarmGivesWayToARequest(t *testing.T) {
	b, p := connected(t, bedOptions{})
	b.serve(p, backend.Request{}, prompt(0, 8))
	b.begin(backend.Request{})
	b.dialect.onErrand = func(Ticket, []int32) { t.Error("a busy engine was prewarmed") }
	if err := b.adapter.Prewarm(t.Context()); err != nil {
		t.Fatal(err)
	}
}

func TestForgetFailsIfThePluginNeverHeardIt(t *testing.T) {
	b, _ := connected(t, bedOptions{})
	equal(t, "the error", b.adapter.Forget(t.Context()), errUnheard)
}

func TestAPluginSaysWhenTheFirstTokenCame(t *testing.T) {
	b, p := connected(t, bedOptions{})
	active, before := b.begin(backend.Request{}), time.Now()
	p.call(message{Op: "first_token", ID: active.ticket.ID, Seconds: 2, Ago: 60}, nil)
	p.call(message{Op: "first_token", ID: active.ticket.ID, Seconds: 9}, nil) // of a list's second prompt
	got := active.Finish(backend.NoCounts)
	if called := got.FirstToken.Add(time.Minute); got.Prefill != 2*time.Second || called.Before(before) || called.After(time.Now()) {
		t.Errorf("got %+v", got)
	}
}
