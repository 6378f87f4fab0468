package plugin

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"rekindle/backend"
	"rekindle/backend/process"
)

func connected(t *testing.T, options bedOptions) (*bed, *fakePlugin) {
	b := newBed(t, options)
	return b, b.connect("boot", b.adapter.url)
}

func TestSavedBlocksComeBackFromWhereMemoryEnds(t *testing.T) {
	b, p := connected(t, bedOptions{})
	equal(t, "the first offer", b.serve(p, backend.Request{}, prompt(0, 4)), 0)

	active, asked := b.begin(backend.Request{}), prompt(0, 4)[:3*testBlockTokens+5]
	equal(t, "the second offer", p.match(active, asked, testBlockTokens), len(asked))
	load := about("load", active.ticket.ID)
	load.First = 1
	if err := p.send(load, tokenBytes(asked)); err != nil {
		t.Fatal(err)
	}
	for i, used := range []int{testBlockTokens, testBlockTokens, 5} {
		m, body := p.next()
		if m.Tokens != testBlockTokens || m.Used != used || !bytes.Equal(body, payload(1+i)) {
			t.Errorf("block %d came as %+v with other bytes or counts", 1+i, m)
		}
	}
	last, _ := p.next()
	equal(t, "the last frame", last.Op, "end")
}

func TestALongerTurnSendsOnlyItsNewBlocks(t *testing.T) {
	b, p := connected(t, bedOptions{})
	b.serve(p, backend.Request{}, prompt(0, 4))
	first, count := p.save(about("save", b.begin(backend.Request{}).ticket.ID), prompt(0, 6))
	equal(t, "the wanted blocks", [2]int{first, count}, [2]int{4, 2})
}

func TestBlocksThatAnotherRequestSavedMeanwhileAreNotSent(t *testing.T) {
	b, p := connected(t, bedOptions{})
	other := b.connect("boot", b.adapter.url)
	equal(t, "the first's want", p.call(about("save", b.begin(backend.Request{}).ticket.ID), prompt(0, 2)).Count, 2)
	wanted := make(chan message)
	go func(id string) { wanted <- other.call(about("save", id), prompt(0, 3)) }(b.begin(backend.Request{}).ticket.ID)
	for i := range 2 {
		_ = p.send(message{Op: "block"}, payload(i))
	}
	want := <-wanted
	equal(t, "the second's want", [2]int{want.First, want.Count}, [2]int{2, 1})
	_ = other.send(message{Op: "block"}, payload(2))
	for _, plugin := range []*fakePlugin{p, other} {
		reply, _ := plugin.next()
		equal(t, "the reply", reply.Op, "end")
	}
	equal(t, "bytes written", b.store.Counters().BytesWritten, int64(3*len(payload(0))))
}

func TestAPluginThatStallsInASaveHoldsUpNoOther(t *testing.T) {
	b, p := connected(t, bedOptions{})
	for i, op := range []string{"save", "save_snapshot"} {
		stalled, tokens := b.connect("boot", b.adapter.url), prompt(int32(1000*i), 4)
		if stalled.call(about(op, b.begin(backend.Request{}).ticket.ID), tokens).Count == 0 {
			t.Fatalf("%s: the store wants nothing", op)
		}
		frame := map[string]string{"save": "block", "save_snapshot": "part"}[op]
		if err := beginFrame(stalled, message{Op: frame}, 1000, []byte("a start")); err != nil {
			t.Fatal(err)
		}
		for _, tokens := range [][]int32{prompt(int32(1000*i+500), 4), tokens} {
			b.serve(p, backend.Request{}, tokens)
			equal(t, "the offer beside a stalled "+op, b.serve(p, backend.Request{}, tokens), len(tokens))
		}
	}
	equal(t, "saves that had to time out first", b.store.Counters().Errors, 0)
}

func TestTenantsAndSaltsShareNothing(t *testing.T) {
	b, p := connected(t, bedOptions{})
	salts := map[string]bool{}
	for _, req := range []backend.Request{{}, {Tenant: "ab"}, {Salt: "ab"}, {Tenant: "a", Salt: "b"}} {
		equal(t, fmt.Sprintf("the first offer to %q/%q", req.Tenant, req.Salt), b.serve(p, req, prompt(0, 4)), 0)
		equal(t, "its second offer", b.serve(p, req, prompt(0, 4)), 4*testBlockTokens)
		salts[b.begin(req).ticket.Salt] = true
	}
	equal(t, "the number of memory salts", len(salts), 4)
}

func TestATicketThatTheProxyDidNotIssueGetsNothing(t *testing.T) {
	b, p := connected(t, bedOptions{})
	b.serve(p, backend.Request{}, prompt(0, 4))
	equal(t, "the offer", p.call(about("match", "made-up"), prompt(0, 4)).Tokens, 0)
	equal(t, "the load's first frame", p.call(about("load", "made-up"), prompt(0, 4)).Op, "end")
	_, count := p.save(about("save", "made-up"), prompt(100, 4))
	equal(t, "the wanted blocks", count, 0)
}

func TestNoStoreLoadsButNeverSaves(t *testing.T) {
	b, p := connected(t, bedOptions{})
	b.serve(p, backend.Request{}, prompt(0, 2))
	written := b.store.Counters().BytesWritten
	equal(t, "the offer", b.serve(p, backend.Request{NoStore: true}, prompt(0, 4)), 2*testBlockTokens)
	equal(t, "bytes written", b.store.Counters().BytesWritten, written)
}

func TestWithPersistenceOffThePluginOnlyGivesItsBoot(t *testing.T) {
	b, p := connected(t, bedOptions{noPersist: true})
	b.serve(p, backend.Request{}, prompt(0, 4))
	equal(t, "the offer", b.serve(p, backend.Request{}, prompt(0, 4)), 0)
	equal(t, "bytes written", b.store.Counters().BytesWritten, 0)
	equal(t, "the run", b.begin(backend.Request{}).Identity().Run, "boot")
}

func TestAPrefixCountsOnlyAsFarAsEveryRankHasIt(t *testing.T) {
	b, p := connected(t, bedOptions{})
	b.serve(p, backend.Request{}, prompt(0, 4))
	id := b.begin(backend.Request{}).ticket.ID
	save, match := about("save", id), about("match", id)
	save.Fingerprint, match.Ranks = "rank 1", []string{"rank 1"}
	p.save(save, prompt(0, 3))
	equal(t, "the offer", p.call(match, prompt(0, 4)).Tokens, 3*testBlockTokens)
}

func TestASaveIsPendingFromFinishUntilEveryPromptIsDone(t *testing.T) {
	b, p := connected(t, bedOptions{})
	active := b.begin(backend.Request{})
	p.match(active, prompt(0, 2), 0)
	p.match(active, prompt(100, 2), 0)
	equal(t, "pending saves during the reply", b.store.Counters().PendingSaves, 0)
	active.Finish(backend.NoCounts)
	for _, pending := range []int64{1, 1} {
		equal(t, "pending saves", b.store.Counters().PendingSaves, pending)
		p.call(message{Op: "done", ID: active.ticket.ID}, nil)
	}
	equal(t, "pending saves at the end", b.store.Counters().PendingSaves, 0)
}

func TestASaveStaysPendingWhenDoneOvertakesItsCommit(t *testing.T) {
	b, scheduler := connected(t, bedOptions{})
	worker, active := b.connect("boot", b.adapter.url), b.begin(backend.Request{})
	scheduler.match(active, prompt(0, 1), 0)
	active.Finish(backend.NoCounts)
	worker.call(about("save", active.ticket.ID), prompt(0, 1))
	scheduler.call(message{Op: "done", ID: active.ticket.ID}, nil)
	equal(t, "pending saves", b.store.Counters().PendingSaves, 1)
	_ = worker.send(message{Op: "block"}, payload(0))
	eventually(t, "the save settles", func() bool { return b.store.Counters().PendingSaves == 0 })
	equal(t, "bytes written", b.store.Counters().BytesWritten, int64(len(payload(0))))
}

func TestAnEnginesDeathDropsItsPendingSaves(t *testing.T) {
	b, p := connected(t, bedOptions{})
	active := b.begin(backend.Request{})
	p.match(active, prompt(0, 2), 0)
	active.Finish(backend.NoCounts)
	p.conn.Close()
	eventually(t, "the save is dropped", func() bool {
		counters := b.store.Counters()
		return counters.PendingSaves == 0 && counters.SavesDropped == 1
	})
}

func TestACutSaveKeepsOnlyItsWholeBlocks(t *testing.T) {
	b, p := connected(t, bedOptions{})
	p.call(about("save", b.begin(backend.Request{}).ticket.ID), prompt(0, 4))
	var frames bytes.Buffer
	for i := range 3 {
		_ = writeFrame(&frames, message{Op: "block"}, payload(i))
	}
	_, _ = p.conn.Write(frames.Bytes()[:frames.Len()-10])
	p.conn.Close()
	eventually(t, "the failure is counted", func() bool { return b.store.Counters().Errors == 1 })
	equal(t, "the offer", b.serve(b.connect("next", b.adapter.url), backend.Request{}, prompt(0, 4)), 2*testBlockTokens)
}

func TestWhenSavesFallBehindOnlyPrefixesSeenTwiceAreKept(t *testing.T) {
	b, p := connected(t, bedOptions{})
	first, second := slices.Concat(prompt(0, 2), prompt(100, 2)), slices.Concat(prompt(0, 2), prompt(200, 2))
	for _, step := range []struct {
		tokens []int32
		blocks int
	}{{first, 0}, {second, 2}} {
		active := b.begin(backend.Request{})
		p.match(active, step.tokens, 0)
		save := about("save", active.ticket.ID)
		save.Behind = true
		_, count := p.save(save, step.tokens)
		equal(t, "the wanted blocks", count, step.blocks)
	}
	equal(t, "dropped saves", b.store.Counters().SavesDropped, 2)
}

// stuck is a context that holds up whoever asks whether it has ended.
type stuck struct {
	context.Context
	asked func()
}

func (s stuck) Err() error {
	s.asked()
	<-s.Done()
	return s.Context.Err()
}

func TestASaveIsDroppedAndNotHeldThroughALongCompaction(t *testing.T) {
	b, p := connected(t, bedOptions{})
	b.serve(p, backend.Request{}, prompt(0, 4))
	ctx, release := context.WithCancel(t.Context())
	begun, ended := make(chan struct{}), make(chan error)
	go func() { ended <- b.store.Compact(stuck{ctx, sync.OnceFunc(func() { close(begun) })}) }()
	<-begun
	_, count := p.save(about("save", b.begin(backend.Request{}).ticket.ID), prompt(100, 4))
	equal(t, "the wanted blocks", count, 0)
	b.serve(p, backend.Request{}, prompt(0, 4))
	equal(t, "dropped saves", b.store.Counters().SavesDropped, 1)
	release()
	<-ended
	equal(t, "the offer after it", b.serve(p, backend.Request{}, prompt(100, 4)), 0)
	equal(t, "the next offer", b.serve(p, backend.Request{}, prompt(100, 4)), 4*testBlockTokens)
}

func TestLoadingStopsWhilePrefillIsFasterAndIsStillMeasured(t *testing.T) {
	b, p := connected(t, bedOptions{})
	b.serve(p, backend.Request{}, prompt(0, 4))
	active := b.begin(backend.Request{})
	id := active.ticket.ID
	const asks = 9
	offers := func() (n int) {
		for range asks {
			n += min(1, p.call(about("match", id), prompt(0, 4)).Tokens)
		}
		return n
	}
	p.call(message{Op: "done", ID: id, Tokens: 1000, Seconds: 0.1}, nil)
	equal(t, "offers before a load was timed", offers(), asks)
	p.call(message{Op: "report", ID: id, Tokens: 1000, Seconds: 5}, nil)
	equal(t, "offers after a load that waited for the engine", offers(), asks)
	active.adapter.rates.ObserveLoad(1000, 200*time.Millisecond)
	equal(t, "offers while loading is slower", offers(), 1)
	active.adapter.rates.ObserveLoad(4000, 10*time.Millisecond)
	equal(t, "offers once it is faster", offers(), asks)
}

func TestTCPNeedsTheToken(t *testing.T) {
	port, err := process.FreePort()
	if err != nil {
		t.Fatal(err)
	}
	config := Config{Listen: fmt.Sprint("127.0.0.1:", port), Token: "0123456789abcdef"}
	b := newBed(t, bedOptions{config: config})
	for token, want := range map[string]string{"": "error", config.Token[1:]: "error", config.Token + "0": "error", config.Token: "hello"} {
		reply := b.dial("tcp", config.Listen).call(message{Op: "hello", Version: version, Token: token}, nil)
		equal(t, fmt.Sprintf("the reply to token %q", token), reply.Op, want)
	}
	equal(t, "the reply to a call without hello", b.dial("tcp", config.Listen).call(about("match", ""), nil).Op, "error")
}

func TestConfigRefusesAnOpenPortWithoutAGoodToken(t *testing.T) {
	for config, complaint := range map[Config]string{
		{}: "", {Listen: ":8081", Token: "0123456789abcdef"}: "",
		{Listen: ":8081"}: "plugins.token", {Listen: ":8081", Token: "short"}: "at least 16",
		{Listen: "8081", Token: "0123456789abcdef"}: "plugins.listen", {Token: "0123456789abcdef"}: "without plugins.listen",
	} {
		if err := config.Validate(); (err == nil) != (complaint == "") || err != nil && !strings.Contains(err.Error(), complaint) {
			t.Errorf("%+v gave %v, want %q", config, err, complaint)
		}
	}
}

func TestTheSocketIsPrivateAndComesBackWhenDeleted(t *testing.T) {
	b := newBed(t, bedOptions{})
	if err := os.Remove(b.socket()); err != nil {
		t.Fatal(err)
	}
	eventually(t, "a 0600 socket is back", func() bool {
		info, err := os.Stat(b.socket())
		return err == nil && info.Mode().Perm() == 0o600
	})
	equal(t, "the reply", b.dial("unix", b.socket()).call(message{Op: "hello", Version: version}, nil).Op, "hello")
}
