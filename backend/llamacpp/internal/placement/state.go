// Package placement decides which slot of llama-server a request gets, what is restored into it, and
// which slots are copied out first. It does no I/O: the state goes in, and a plan comes out.
//
// Invariants, each of which a property test checks against a model of the engine:
//
//   - Once several scopes have used an engine, a plan allows reuse only where all that the engine could reuse is the request's own.
//   - No plan destroys an unsaved turn, unless the request extends it.
//   - Nothing is counted on to be in the engine's RAM cache.
package placement

import (
	"slices"
	"time"

	"rekindle/backend/llamacpp/internal/prompt"
	"rekindle/cache"
)

// NoSlot stands where no slot is meant. As a request's slot, it leaves the choice to the engine.
const NoSlot = -1

// TrivialTokens is the shortest prefix that is worth keeping. A shorter one is only the chat template's opening.
const TrivialTokens = 32

// Scope is who may share KV.
type Scope struct {
	Tenant, Salt string
	Variant      string // what the request chose that shapes its KV
}

// Engine is what holds for a whole run.
type Engine struct {
	Context, Batch, MicroBatch int

	CanCopy    bool // slots can be saved, restored and erased
	SharedPool bool // the slots share one context, and the engine empties idle ones when that is full
	// RAMCache means that the engine has a cache of its own behind the slots, or may have.
	RAMCache bool
	// ClearsIdle means that the start of any task moves every idle slot to the RAM cache.
	ClearsIdle bool
	// Similarity is --slot-prompt-similarity, or its default if that cannot be read.
	Similarity      float64
	SimilarityKnown bool

	Stateful    bool // a prompt can be resumed only at some positions
	Sliding     bool // all of the state is a sliding window
	Window      int  // 0 where there is none, or the engine does not reveal it
	Checkpoints bool // a copy of a slot includes the engine's checkpoints
}

// State is the engine now.
type State struct {
	Engine
	Slots []Slot

	MultiScope bool // the engine's memory may hold more than one scope's KV
	// Unseen means that a task is on its way whose start changes other slots than the one it was given.
	Unseen bool
	// Strays means that requests are running which were sent without a plan, and may take any slot at any time.
	Strays bool
	// Flood means that a request is running whose tasks take any slot as soon as it is free.
	Flood bool
	// Promised counts the idle slots that earlier requests are reading a restore for.
	Promised int

	// RAMCacheUsed means that a prompt may have gone to the RAM cache.
	RAMCacheUsed bool
	// LeftBehind lists such prompts. They are only a reason to let the engine look, which then fares as it would bare.
	LeftBehind []*Holding
}

// Kept says where else a slot's content is.
type Kept int

// The places.
const (
	Nowhere Kept = iota
	InStore
	InMemory // in a hand-over that rekindle holds, and perhaps in the store too
)

// Slot is one of the engine's places for a conversation.
type Slot struct {
	Holding *Holding // nil if it is empty, or its content is not known
	Unknown int      // how many tokens it may hold, if it has no Holding
	Kept    Kept
	Used    time.Time

	Unsaved bool // it has a turn that is to be copied out
	OffDisk bool // that copy is to stay in memory
	Unsure  bool // that turn ended in a way that only a copy will show
	Due     bool // that turn must be copied even before its own next turn
	Copying bool

	Busy  bool
	Phase Phase // while it is busy
	Ahead bool  // it is busy with one small batch that no client asked for
}

// Phase says how soon a running task can end.
type Phase int

// The phases.
const (
	Prefilling Phase = iota // it has more than a batch of its prompt to go
	Replying                // any token may be its last
	Ending                  // its limit of tokens is within reach
)

func (s Slot) length() int {
	if s.Holding != nil {
		return s.Holding.Length
	}
	return s.Unknown
}

// Request is what placement knows of one.
type Request struct {
	Scope Scope
	prompt.Prompt
	Hashes []cache.PrefixHash
	// Guessed means that the tokens are those of an earlier turn with the same prefix hashes. They prove nothing.
	Guessed bool

	Slot       int  // the client's own choice, or NoSlot
	Afresh     bool // the engine is to reuse nothing
	Shifts     bool // the engine may also reuse stretches beyond the shared prefix, by --cache-reuse
	Infill     bool
	Oversized  bool // the engine is all but sure to refuse it for its length
	Ahead      bool // no client has sent it yet
	Recomputes bool // it is ahead, and made of stored tokens whose KV no longer fits
	OffDisk    bool // its KV is to stay in memory

	Tasks int // how many slots it takes, at once or in turn
	Form  Form
	// Followed lists the slots whose prefill it has waited for long enough.
	Followed []int
}

// Form says how far the engine can be told what to do with a request.
type Form int

// The forms.
const (
	OnePrompt  Form = iota
	PromptList      // it heeds cache_prompt, but cannot be given one slot
	Embedding       // it heeds nothing, and reuses what its slot holds
	Unreadable      // it heeds nothing, and may look in the RAM cache too
)

// Sources is what could be restored for a request.
type Sources struct {
	Prefix int        // the longest that a slot can be built with
	Whole  []*Holding // the hand-overs in memory, which go back in as they are and so cost no building
	// WorthLoading reports whether moving so many tokens beats computing the gain.
	WorthLoading func(tokens, gain int) bool
}

// Action is what a plan asks for first.
type Action int

// The actions. After any but Launch and Refuse, ask for a plan again.
const (
	Wait     Action = iota // until the slots change
	Tokenize               // the guess is not enough
	Follow                 // wait for the prefill in Slot, which the request shares
	Copy                   // copy out the slots in Copy
	Restore                // fill Slot
	Launch                 // send the request
	Refuse                 // it cannot be isolated
)

// Plan is the next thing to do for a request. Its zero value reuses nothing.
type Plan struct {
	Action Action
	Slot   int
	Copy   []int

	// Before a restore or a launch:
	Erase []int // empty these slots
	Guard int   // queue a save behind this slot's task, unless it is NoSlot

	// Of a restore, also one that has to wait for a copy:
	Prefix int      // build a slot with so many tokens, or
	Whole  *Holding // give this hand-over back

	// Of a launch:
	Reuse bool     // send it without cache_prompt: false
	From  *Holding // what the engine starts from, if that is known
	Have  int      // how many tokens that spares it
	// Carry means that the request takes over its slot's unsaved turn, which it extends.
	Carry bool
	// Hinted means that the engine may find more of the prompt than is known here, which a shorter prompt would destroy.
	Hinted bool
	// Flood means that no request that is given a slot may be sent until this one ends.
	Flood bool
	// UsesRAMCache means that the launch may put a prompt in the RAM cache.
	UsesRAMCache bool
}

// Idle lists the slots that run no task.
func (s State) Idle() (idle []int) {
	for i, slot := range s.Slots {
		if !slot.Busy {
			idle = append(idle, i)
		}
	}
	return idle
}

// Spare picks the idle slot that is least missed: an empty one, or else the least recently used. There must be one.
func (s State) Spare() int {
	return slices.MinFunc(s.Idle(), func(a, b int) int {
		x, y := s.Slots[a], s.Slots[b]
		switch emptyX, emptyY := x.length() == 0 && !x.Unsaved, y.length() == 0 && !y.Unsaved; {
		case emptyX && !emptyY:
			return -1
		case emptyY && !emptyX:
			return 1
		}
		return x.Used.Compare(y.Used)
	})
}

func (s State) idleWhere(test func(at int, slot Slot) bool) []int {
	return slices.DeleteFunc(s.Idle(), func(at int) bool { return !test(at, s.Slots[at]) })
}
