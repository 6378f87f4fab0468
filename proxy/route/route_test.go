package route

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"rekindle/cache"
)

// trialFleet plays the proxy's part, on a clock of its own.
type trialFleet struct {
	*Router
	now      time.Time
	replicas []Replica
}

func newTrialFleet(size int) *trialFleet {
	f := &trialFleet{Router: New(cache.NewHistory()), now: time.Unix(1e9, 0)}
	for i := range size {
		f.replicas = append(f.replicas, Replica{Name: fmt.Sprint("http://engine", i), Run: "first"})
	}
	return f
}

// prompt has a message of 4 KiB, or 1,024 tokens, for each name.
func prompt(names ...any) Request {
	c := cache.NewPrefixHasher()
	for _, name := range names {
		c.Mark(fmt.Sprint(name))
		c.Text(strings.Repeat("x", 4096))
		c.EndPart()
	}
	return Request{Hashes: c.Hashes(), Stream: true}
}

func (f *trialFleet) send(req Request) *Ticket {
	f.now = f.now.Add(time.Microsecond)
	return f.Route(f.now, req, f.replicas)
}

func (f *trialFleet) sendTo(replica int, req Request) *Ticket {
	before := slices.Clone(f.replicas)
	defer copy(f.replicas, before)
	for i := range f.replicas {
		f.replicas[i].Excluded = i != replica
	}
	return f.send(req)
}

// end gives the first token after a time, and finishes the request.
func (f *trialFleet) end(t *Ticket, after time.Duration, o Outcome) int {
	f.now = f.now.Add(after)
	t.FirstToken(f.now)
	on := f.replicas[t.Replica]
	f.history.Record(&cache.PrefixRecord{Backend: on.Name, Run: on.Run, Fingerprint: on.Fingerprint, At: f.now, Hashes: t.working})
	o.PromptTokens = t.bytes / 4
	t.Done(f.now, o)
	return t.Replica
}

var uncounted = Outcome{CachedTokens: -1}

func (f *trialFleet) serve(req Request) int { return f.end(f.send(req), time.Second, uncounted) }

// choice is where a request would go.
func (f *trialFleet) choice(req Request) int {
	t := f.send(req)
	t.Done(f.now, Outcome{})
	return t.Replica
}

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

func TestConversationsSpreadAndEachStaysWhereItBegan(t *testing.T) {
	f, home, taken := newTrialFleet(4), map[int]int{}, [4]int{}
	for turn := range 30 {
		for c := range 8 {
			messages := []any{fmt.Sprint("conversation", c)}
			for i := range turn {
				messages = append(messages, i)
			}
			at := f.serve(prompt(messages...))
			if turn == 0 {
				home[c] = at
				taken[at]++
			}
			equal(t, fmt.Sprint("conversation ", c, ", turn ", turn), at, home[c])
		}
	}
	equal(t, "conversations by replica", taken, [4]int{2, 2, 2, 2})
}

func TestALoneConversationOrPromptNeverMoves(t *testing.T) {
	for _, grows := range []bool{true, false} {
		f, messages := newTrialFleet(3), []any{"start"}
		home := f.serve(prompt(messages...))
		for turn := range 300 {
			if grows {
				messages = append(messages, turn)
			}
			equal(t, "replica", f.serve(prompt(messages...)), home)
		}
	}
}

func TestConcurrentRequestsWithOneColdPrefixGoTogether(t *testing.T) {
	f := newTrialFleet(4)
	first := f.send(prompt("a", "b", "c", 0))
	for i := 1; i < hotRequests; i++ {
		equal(t, "replica", f.send(prompt("a", "b", "c", i)).Replica, first.Replica)
	}
}

func TestAHotPrefixDoesNotPileUpOnOneReplica(t *testing.T) {
	for _, stream := range []bool{true, false} {
		f, hot, taken := newTrialFleet(4), prompt("a", "b", "c"), make([]int, 4)
		hot.Hint, hot.Stream = "one key", stream
		f.serve(hot)
		for range 64 {
			taken[f.send(hot).Replica]++
		}
		if slices.Max(taken) > 64/4*3/2 {
			t.Errorf("requests by replica: %v", taken)
		}
	}
}

func TestACommonSystemPromptDoesNotLeaveReplicasEmpty(t *testing.T) {
	f, taken := newTrialFleet(4), make([]int, 4)
	for i := range 400 {
		taken[f.serve(prompt("system", i))]++
	}
	if slices.Max(taken) > 400/4*3/2 {
		t.Errorf("requests by replica: %v", taken)
	}
}

func TestAShortQueueIsWorthAHitAndALongOneIsNot(t *testing.T) {
	f := newTrialFleet(2)
	home := f.serve(prompt("mine"))
	f.sendTo(home, prompt("other"))
	equal(t, "behind a short queue", f.choice(prompt("mine")), home)
	f.sendTo(home, prompt(1, 2, 3, 4, 5, 6))
	equal(t, "behind a long queue", f.choice(prompt("mine")), 1-home)
}

func TestAReplicaThatIsLateLosesItsRequests(t *testing.T) {
	f := newTrialFleet(2)
	home := f.serve(prompt("mine"))
	f.sendTo(home, prompt("stuck"))
	f.now = f.now.Add(15 * time.Second)
	equal(t, "replica", f.choice(prompt("mine")), 1-home)
}

func TestARestartOrForgetEmptiesAReplicasMemory(t *testing.T) {
	for name, empty := range map[string]func(*trialFleet){
		"restart": func(f *trialFleet) { f.replicas[0].Run = "second" },
		"forget":  func(f *trialFleet) { f.Forget(f.now.Add(1), f.replicas[0]) },
	} {
		f := newTrialFleet(2)
		f.end(f.sendTo(1, prompt("a")), time.Second, uncounted)
		f.end(f.sendTo(0, prompt("a", "b")), time.Second, uncounted)
		equal(t, "before the "+name, f.choice(prompt("a", "b")), 0)
		empty(f)
		equal(t, "after the "+name, f.choice(prompt("a", "b")), 1)
	}
}

func TestAServerThatRunsEachModelApartKeepsItsConversations(t *testing.T) {
	f := newTrialFleet(2)
	home := f.serve(prompt("a"))
	f.replicas[0].Run, f.replicas[1].Run = "", ""
	for range 2 {
		equal(t, "replica", f.choice(prompt("a", "b")), home)
	}
}

func TestAConversationMovesToAReplicaThatCanRestoreIt(t *testing.T) {
	for _, able := range []int{1, 2} {
		f := newTrialFleet(3)
		f.replicas[0].Fingerprint, f.replicas[able].Fingerprint, f.replicas[3-able].Fingerprint = "weights", "weights", "other weights"
		f.end(f.sendTo(0, prompt("a", "b")), time.Second, uncounted)
		f.replicas[0].Excluded = true
		equal(t, "replica", f.choice(prompt("a", "b", "c")), able)
	}
}

func TestMeasuredRatesCountUntilTheyAreStale(t *testing.T) {
	for fast := range 2 {
		f := newTrialFleet(2)
		f.end(f.sendTo(1-fast, prompt("x")), 5*time.Second, Outcome{})
		f.end(f.sendTo(fast, prompt("y", "z")), time.Second, Outcome{})
		equal(t, "a cold prompt", f.choice(prompt("new")), fast)
		f.now = f.now.Add(time.Hour)
		equal(t, "an hour later", f.choice(prompt("newer")), 1-fast)

		f = newTrialFleet(3)
		for i := range f.replicas {
			f.replicas[i].Fingerprint = "weights"
		}
		f.end(f.sendTo(1-fast, prompt("x")), time.Second, Outcome{CachedTokens: 1024, RestoredTokens: 1024, Restore: time.Second})
		f.end(f.sendTo(fast, prompt("y")), time.Second, Outcome{CachedTokens: 1024, RestoredTokens: 1024, Restore: time.Millisecond})
		f.end(f.sendTo(2, prompt("stored")), time.Second, uncounted)
		f.replicas[2].Excluded = true
		equal(t, "a stored prompt", f.choice(prompt("stored")), fast)
	}
}

func TestAnEngineThatServesOneReplyAtATimeIsNotWaitedFor(t *testing.T) {
	for wait, want := range map[time.Duration]int{0: 0, time.Minute: 1} {
		f := newTrialFleet(2)
		f.end(f.sendTo(0, prompt("mine")), time.Second, Outcome{})
		f.sendTo(0, prompt("a long reply")).FirstToken(f.now)
		f.end(f.sendTo(0, prompt("mine")), wait, Outcome{CachedTokens: 1024})
		equal(t, fmt.Sprint("after a wait of ", wait), f.choice(prompt("mine")), want)
	}
}

func TestCapacityIsLearnedFromCachedCountsAndFollowsAChange(t *testing.T) {
	f, random := newTrialFleet(2), rand.New(rand.NewPCG(1, 2))
	var held []int // the engine's memory, newest first
	for _, capacity := range []int{20, 60, 5} {
		for range 1500 {
			c, o := random.IntN(200), Outcome{}
			if at := slices.Index(held, c); at >= 0 {
				held, o.CachedTokens = slices.Delete(held, at, at+1), 1024
			}
			held = slices.Insert(held, 0, c)
			held = held[:min(len(held), capacity)]
			f.end(f.sendTo(0, prompt(c)), time.Second, o)
		}
		got := f.engine(f.replicas[0]).memory.capacity / 4096
		if got < 0.7*float64(capacity) || got > 1.3*float64(capacity) {
			t.Errorf("a capacity of %d prompts was taken for %.1f", capacity, got)
		}
	}
	f.end(f.sendTo(0, prompt("a", "b")), time.Second, Outcome{})
	f.end(f.sendTo(1, prompt("a")), time.Second, Outcome{})
	options := func() []option { return f.survey(prompt("a", "b").Hashes, f.replicas) }
	equal(t, "cuts held at first", options()[0].held, len(prompt("a", "b").Hashes))
	for i := range 10 {
		f.end(f.sendTo(0, prompt("filler", i)), time.Second, Outcome{})
	}
	equal(t, "cuts held later", options()[0].held, 0)
	equal(t, "cuts held by the idle replica", options()[1].held, len(prompt("a").Hashes))
}

func TestAHintGathersPromptsButGivesWayToAHit(t *testing.T) {
	f, used := newTrialFleet(4), map[int]bool{}
	hinted := func(hint string, req Request) Request {
		req.Hint = hint
		return req
	}
	for key := range 24 {
		used[newTrialFleet(4).serve(hinted(fmt.Sprint(key), prompt(key)))] = true
	}
	equal(t, "replicas that hints point to", len(used), 4)

	home := f.serve(hinted("key", prompt("first")))
	for i := range 50 {
		equal(t, "replica", f.serve(hinted("key", prompt(i))), home)
	}
	elsewhere := (home + 1) % 4
	f.end(f.sendTo(elsewhere, prompt("held")), time.Second, uncounted)
	equal(t, "a prompt held elsewhere", f.choice(hinted("key", prompt("held"))), elsewhere)
}

func TestAnyOrderOfEventsLeavesNothingBehind(t *testing.T) {
	f, random := newTrialFleet(3), rand.New(rand.NewPCG(3, 4))
	var open []*Ticket
	for range 5000 {
		for i := range f.replicas {
			f.replicas[i].Excluded = random.IntN(4) == 0
		}
		req := prompt(random.IntN(3), random.IntN(30))
		req.Hashes, req.Stream = req.Hashes[:random.IntN(len(req.Hashes)+1)], random.IntN(2) == 0
		ticket := f.send(req)
		if none := !slices.ContainsFunc(f.replicas, func(r Replica) bool { return !r.Excluded }); none != (ticket == nil) || !none && f.replicas[ticket.Replica].Excluded {
			t.Fatalf("%+v was chosen among %+v", ticket, f.replicas)
		} else if !none {
			open = append(open, ticket)
		}
		for len(open) > random.IntN(40) {
			at := random.IntN(len(open))
			f.end(open[at], time.Duration(random.IntN(3))*time.Second, Outcome{CachedTokens: random.IntN(4000) - 1, RestoredTokens: random.IntN(4000), Restore: time.Duration(random.IntN(1e9))})
			open[at].Done(f.now, Outcome{})
			open = slices.Delete(open, at, at+1)
		}
	}
	for _, ticket := range open {
		ticket.Done(f.now, Outcome{})
	}
	for _, e := range f.engines {
		if e.inFlight != 0 || len(e.working) != 0 || e.wait(f.now) != 0 || e.streams.work != 0 || e.others.work != 0 || len(e.memory.intakes) > maxIntakes {
			t.Errorf("left behind: %+v", e)
		}
	}
}

// BenchmarkRoute times all that routing adds to a 128 KiB request, a turn of one of the
// conversations on record. They share a system prompt and hold over a million prefixes.
func BenchmarkRoute(b *testing.B) {
	const conversations, length, system = 9000, 128, 4
	for _, size := range []int{4, 64} {
		b.Run(fmt.Sprint(size, " replicas"), func(b *testing.B) {
			f, random := newTrialFleet(size), rand.New(rand.NewPCG(5, 6))
			prompts := make([][]cache.PrefixHash, conversations)
			for c := range prompts {
				for i := range length + 1 {
					key := random.Uint64()
					if i < system {
						key = uint64(i)
					}
					prompts[c] = append(prompts[c], cache.PrefixHash{Key: key, Bytes: 1024 * (i + 1)})
				}
				f.end(f.sendTo(c%size, Request{Hashes: prompts[c][:length], Stream: true}), time.Millisecond, Outcome{})
			}
			if n := len(f.history.Latest(conversations)); n*(length-system) < 1e6 {
				b.Fatalf("the history kept only %d conversations", n)
			}
			for b.Loop() {
				t := f.send(Request{Hashes: prompts[random.IntN(conversations)], Hint: "key", Stream: true})
				t.FirstToken(f.now.Add(time.Millisecond))
				t.Done(f.now, Outcome{PromptTokens: 256 * (length + 1), CachedTokens: 256 * length})
			}
		})
	}
}
