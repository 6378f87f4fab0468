package placement

import (
	"reflect"
	"slices"
	"testing"
	"time"

	"rekindle/backend/llamacpp/internal/prompt"
)

// text is n tokens that no other number's text shares.
func text(number, n int) []int32 { return slices.Repeat([]int32{int32(number)}, n) }

func asks(tenant string, parts ...[]int32) Request {
	return Request{Scope: Scope{Tenant: tenant}, Prompt: prompt.Prompt{Tokens: slices.Concat(parts...)}, Slot: NoSlot, Tasks: 1}
}

func holds(tenant string, parts ...[]int32) *Holding {
	return Engine{}.Built(Scope{Tenant: tenant}, slices.Concat(parts...))
}

func always(int, int) bool { return true }

func TestPlans(t *testing.T) {
	own := Engine{Context: 100_000, Batch: 2048, MicroBatch: 512, CanCopy: true, Similarity: 0.1, SimilarityKnown: true}
	stock := own
	stock.RAMCache, stock.ClearsIdle = true, true
	system, more := text(1, 1000), text(2, 50)
	chat, other := holds("a", system, text(3, 200)), holds("a", text(4, 500))
	nextTurn, newChat := asks("a", chat.Tokens, more), asks("a", text(5, 500))
	unsaved, stored := Slot{Holding: chat, Unsaved: true}, Slot{Holding: chat, Kept: InStore}
	with := func(s Slot, change func(*Slot)) Slot { change(&s); return s }
	busy := with(unsaved, func(s *Slot) { s.Busy, s.Phase = true, Replying })
	loose := func(form Form) Request { return Request{Scope: Scope{Tenant: "b"}, Slot: NoSlot, Tasks: 1, Form: form} }

	for name, c := range map[string]struct {
		state   State
		req     Request
		sources Sources
		want    Plan
	}{
		"a next turn takes over its unsaved slot, with no copy": {
			state: State{Engine: own, Slots: []Slot{{}, unsaved}}, req: nextTurn,
			want: Plan{Action: Launch, Slot: 1, Reuse: true, From: chat, Have: 1200, Carry: true},
		},
		"a copy that is due comes before the next turn": {
			state: State{Engine: own, Slots: []Slot{with(unsaved, func(s *Slot) { s.Due = true })}}, req: nextTurn,
			want: Plan{Action: Copy, Copy: []int{0}},
		},
		"a turn that is to stay off the disk joins no copy that goes there": {
			state: State{Engine: own, Slots: []Slot{unsaved}}, req: func() Request { r := nextTurn; r.OffDisk = true; return r }(),
			want: Plan{Action: Copy, Copy: []int{0}},
		},
		"nor the other way round": {
			state: State{Engine: own, Slots: []Slot{with(unsaved, func(s *Slot) { s.OffDisk = true })}}, req: nextTurn,
			want: Plan{Action: Copy, Copy: []int{0}},
		},
		"a turn that the next one does not extend is copied": {
			state: State{Engine: own, Slots: []Slot{unsaved}}, req: asks("a", system, more, text(3, 200)),
			want: Plan{Action: Copy, Copy: []int{0}},
		},
		"a new chat takes a spare slot, and copies nothing": {
			state: State{Engine: own, Slots: []Slot{unsaved, {}}}, req: newChat,
			want: Plan{Action: Launch, Slot: 1, Reuse: true},
		},
		"an engine that clears idle slots has them copied first": {
			state: State{Engine: stock, Slots: []Slot{unsaved, {}}}, req: newChat,
			want: Plan{Action: Copy, Copy: []int{0}},
		},
		"and has a save queued behind a running reply": {
			state: State{Engine: stock, Slots: []Slot{{}, busy}}, req: newChat,
			want: Plan{Action: Launch, Reuse: true, Guard: 1, UsesRAMCache: true},
		},
		"but waits for one that is about to end": {
			state: State{Engine: stock, Slots: []Slot{{}, with(busy, func(s *Slot) { s.Phase = Ending })}}, req: newChat,
			want: Plan{Action: Wait},
		},
		"a slot that rekindle holds is erased, so the engine does not copy it again": {
			state: State{Engine: stock, Slots: []Slot{{}, {Holding: chat, Kept: InMemory}}}, req: newChat,
			want: Plan{Action: Launch, Reuse: true, Erase: []int{1}},
		},
		"a restore goes to a spare slot": {
			state: State{Engine: own, Slots: []Slot{{Holding: other, Kept: InStore}, {}}}, req: nextTurn, sources: Sources{Prefix: 1200},
			want: Plan{Action: Restore, Slot: 1, Prefix: 1200, Have: 1200},
		},
		"a hand-over in memory goes back whole": {
			state: State{Engine: own, Slots: []Slot{{}}}, req: nextTurn, sources: Sources{Prefix: 1200, Whole: []*Holding{chat}},
			want: Plan{Action: Restore, Whole: chat, Have: 1200},
		},
		"a running prefill of the same start is waited for": {
			state: State{Engine: own, Slots: []Slot{{}, busy}}, req: asks("a", system, more),
			want: Plan{Action: Follow, Slot: 1},
		},
		"but never another tenant's": {
			state: State{Engine: own, MultiScope: true, Slots: []Slot{{}, busy}}, req: asks("b", system, more),
			want: Plan{Action: Launch},
		},
		"another tenant's slot is erased, and nothing is reused": {
			state: State{Engine: own, MultiScope: true, Slots: []Slot{stored}}, req: asks("b", chat.Tokens),
			want: Plan{Action: Launch, Erase: []int{0}},
		},
		"text hashes prove nothing where the engine could find another's prompt": {
			state: State{Engine: stock, MultiScope: true, Slots: []Slot{stored}}, req: func() Request { r := nextTurn; r.Guessed = true; return r }(),
			want: Plan{Action: Tokenize},
		},
		"a small part of a slot is no proof either": {
			state: State{Engine: stock, MultiScope: true, Slots: []Slot{stored}}, req: asks("a", system[:300], more),
			want: Plan{Action: Launch, UsesRAMCache: true},
		},
		"with no idle slot, it waits here and not in the engine": {
			state: State{Engine: own, Slots: []Slot{busy}}, req: newChat,
			want: Plan{Action: Wait},
		},
		"embeddings wait for the copy of a slot that they may take": {
			state: State{Engine: own, Slots: []Slot{unsaved, {}}}, req: loose(Embedding),
			want: Plan{Action: Copy, Copy: []int{0}},
		},
		"a list that outnumbers the idle slots does not wait for a running reply": {
			state: State{Engine: stock, Slots: []Slot{{}, busy}}, req: Request{Slot: NoSlot, Tasks: 3, Form: PromptList},
			want: Plan{Action: Launch, Slot: NoSlot, Reuse: true, Flood: true, UsesRAMCache: true},
		},
		"but does if there is none": {
			state: State{Engine: stock, Slots: []Slot{busy}}, req: Request{Slot: NoSlot, Tasks: 3, Form: PromptList},
			want: Plan{Action: Wait},
		},
		"a route that may look in a shared RAM cache is refused": {
			state: State{Engine: stock, MultiScope: true, Slots: []Slot{{}}}, req: loose(Unreadable),
			want: Plan{Action: Refuse},
		},
	} {
		c.sources.WorthLoading = always
		got := c.state.Place(c.req, c.sources)
		if got.Action == Copy { // the rest is planned anew after it
			got = Plan{Action: Copy, Copy: got.Copy}
		}
		if c.want.Guard == 0 && (got.Action == Launch || got.Action == Restore) {
			c.want.Guard = NoSlot
		}
		for _, list := range []*[]int{&got.Copy, &got.Erase} {
			if len(*list) == 0 {
				*list = nil
			}
		}
		if !reflect.DeepEqual(got, c.want) {
			t.Errorf("%s:\n got %+v\nwant %+v", name, got, c.want)
		}
	}
}

func TestACopyMustEarnItsTime(t *testing.T) {
	const ms = time.Millisecond
	for _, c := range []struct {
		Unsaved
		due  bool
		rest time.Duration
	}{
		{Unsaved{Prefill: 3100 * ms, CopyTime: 100 * ms}, false, 400 * ms},
		{Unsaved{Prefill: 3200 * ms, CopyTime: 100 * ms}, true, 400 * ms},
		{Unsaved{CopyTime: ms}, false, 20 * ms},
		{Unsaved{CopyTime: time.Minute}, false, 30 * time.Second},
		{Unsaved{CopyTime: time.Minute, Cancellable: true}, false, 5 * time.Second},
		{Unsaved{CopyTime: time.Minute, SleepsAfter: 2 * time.Second}, false, time.Second},
	} {
		if c.Due() != c.due || c.Rest() != c.rest {
			t.Errorf("%+v: due is %t, and it rests %v", c.Unsaved, c.Due(), c.Rest())
		}
	}
}
