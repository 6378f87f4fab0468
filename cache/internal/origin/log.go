// Package origin remembers where KV came from: which conversation a request belongs
// to, which prefixes that conversation has used, and which names a model goes by.
//
// A conversation is a request, every request whose prompt repeats or continues it, and
// so on in both directions. So it has all its turns, retries and edits, and not the
// others that only begin with the same system prompt or document. A request that continues
// none is an opening. Many people may send the same one, so a repeated opening ties nothing together.
//
// Invariants:
//
//  1. It keeps hashes and ids, never text or tokens.
//  2. It is bounded. The conversations that have been idle longest are forgotten first.
//  3. Nothing is saved for a request once what it belongs to has been purged.
package origin

import (
	"container/list"
	"encoding/json"
	"maps"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/cespare/xxhash/v2"

	"rekindle/cache/internal/blocks"
	"rekindle/cache/internal/history"
)

const (
	// maxRequests bounds the ids of one conversation, which a client that repeats one prompt for ever would not.
	maxRequests = 1024
	// minPrompt is the fewest tokens that tell a conversation. All prompts may begin with one that is shorter.
	minPrompt = 8
	// longestRequest is how long after a purge a request that began before it may still try to save.
	longestRequest = 24 * time.Hour
)

// conversation is stored as one note. "End" is a hash of a request's whole prompt, or of a response's id.
type conversation struct {
	Tenant       string            `json:"tenant"`
	Salt         uint64            `json:"salt"` // its hash
	At           time.Time         `json:"at"`
	Model        uint64            `json:"model"`                   // the hash of the name in its first request
	Continued    bool              `json:"continued,omitempty"`     // it is more than an opening
	Openings     set               `json:"openings,omitempty"`      // the ends of the openings that it has or follows
	Repeated     set               `json:"repeated,omitempty"`      // those of them that have been sent more than once
	FirstPrompts set               `json:"first_prompts,omitempty"` // those of Prompts that are an opening's
	Requests     set               `json:"requests,omitempty"`      // hashes of their ids; unlike the other sets, in the order of arrival
	Ends         set               `json:"ends,omitempty"`          // all others that a later request may continue
	Records      set               `json:"records,omitempty"`       // the ends of all its prefix records
	Saved        set               `json:"saved,omitempty"`         // those of them whose KV reached the disk
	Unsaved      map[uint64]string `json:"unsaved,omitempty"`       // those of them whose KV was refused, and why
	Responses    []string          `json:"responses,omitempty"`     // the ids under which its replies are kept
	Prompts      set               `json:"prompts,omitempty"`       // token hashes of whole prompts; what follows one is this conversation's
	Prefixes     set               `json:"prefixes,omitempty"`      // token hashes at the end of each block and snapshot that it has used
	Spaces       set               `json:"spaces,omitempty"`        // the keys of its namespaces
	Wrote        set               `json:"wrote,omitempty"`         // the keys of the nodes that it was the first to save

	key     string
	size    int64
	element *list.Element
}

// cost is about what the conversation takes in memory.
func (c *conversation) cost() int64 {
	return int64(512 + 96*(len(c.Requests)+len(c.Responses)+len(c.Unsaved)) + 256*len(c.Openings) + 32*(len(c.Ends)+len(c.Records)) + 8*(len(c.Saved)+len(c.Prompts)+len(c.Prefixes)+len(c.Wrote)))
}

func (c *conversation) absorb(other *conversation) {
	c.Requests, c.Responses = slices.Concat(other.Requests, c.Requests), slices.Concat(other.Responses, c.Responses)
	c.Openings.add(other.Openings...)
	c.Repeated.add(other.Repeated...)
	c.FirstPrompts.add(other.FirstPrompts...)
	c.Ends.add(other.Ends...)
	c.Records.add(other.Records...)
	c.Saved.add(other.Saved...)
	for end, why := range other.Unsaved {
		c.noteUnsaved(end, why)
	}
	c.Prompts.add(other.Prompts...)
	c.Prefixes.add(other.Prefixes...)
	c.Spaces.add(other.Spaces...)
	c.Wrote.add(other.Wrote...)
}

func (c *conversation) noteUnsaved(end uint64, why string) {
	if c.Unsaved == nil {
		c.Unsaved = map[uint64]string{}
	}
	c.Unsaved[end] = why
}

// request has only its conversation after a restart.
type request struct {
	conversation    *conversation
	began           time.Time
	model           string
	end             uint64
	shared, opening bool
	refused         bool // one of its saves was
}

// Log is safe for concurrent use.
type Log struct {
	notes             history.Notes
	conversationNotes history.TenantNotes
	maxSize           int64
	maxAge            time.Duration

	// Lock order: mu, then the history's.
	mu            sync.Mutex
	conversations list.List // the longest idle first
	size          int64
	requests      map[uint64]*request
	byEnd         map[uint64]*conversation
	byOpening     map[uint64]map[*conversation]bool
	bySaved       map[uint64]*conversation
	byUnsaved     map[uint64]*conversation
	collected     map[uint64][]blocks.Chain
	purged        map[uint64]time.Time // requests, and when
	purgedModels  map[string]time.Time // by fingerprint
	models        models
	again         recomputations
}

// Open reads the log from the notes. It takes maxSize of memory at most, and forgets what has been idle for maxAge, unless that is 0.
func Open(h *history.History, maxSize int64, maxAge time.Duration) *Log {
	l := &Log{
		notes: h.Notes("origin"), conversationNotes: h.TenantNotes("conversation", history.Requests),
		maxSize: maxSize, maxAge: maxAge, requests: map[uint64]*request{}, byEnd: map[uint64]*conversation{},
		byOpening: map[uint64]map[*conversation]bool{}, bySaved: map[uint64]*conversation{}, byUnsaved: map[uint64]*conversation{},
		collected: map[uint64][]blocks.Chain{}, purged: map[uint64]time.Time{}, purgedModels: map[string]time.Time{},
	}
	_ = json.Unmarshal(l.notes.Note(modelsNote), &l.models) // there is none in a new store
	var found []*conversation
	for key, note := range l.conversationNotes.All() {
		c := &conversation{key: key}
		if json.Unmarshal(note, c) == nil {
			found = append(found, c)
		}
	}
	slices.SortFunc(found, func(a, b *conversation) int { return a.At.Compare(b.At) })
	for _, c := range found {
		c.element, c.size = l.conversations.PushBack(c), c.cost()
		l.size += c.size
		l.index(c)
	}
	l.trim()
	return l
}

func (l *Log) index(c *conversation) {
	for _, id := range c.Requests {
		if l.requests[id] == nil {
			l.requests[id] = &request{}
		}
		l.requests[id].conversation = c
	}
	for _, end := range c.Ends {
		l.byEnd[end] = c
	}
	for end := range c.Unsaved {
		l.byUnsaved[end] = c
	}
	for _, end := range c.Saved {
		l.bySaved[end] = c
	}
	for _, end := range c.Openings {
		l.addOpening(c, end)
	}
}

// changed has c written with the history's next commit.
func (l *Log) changed(c *conversation) {
	l.size += c.cost() - c.size
	c.At, c.size = time.Now(), c.cost()
	l.conversations.MoveToBack(c.element)
	l.keep(c)
	l.trim()
}

func (l *Log) keep(c *conversation) {
	l.conversationNotes.Of(c.Tenant).SetNoteFunc(c.key, l.encoder(c))
}

func (l *Log) encoder(v any) func() []byte {
	return func() []byte {
		l.mu.Lock()
		defer l.mu.Unlock()
		text, _ := json.Marshal(v) // plain data
		return text
	}
}

func (l *Log) trim() {
	for e := l.conversations.Front(); e != nil; e = l.conversations.Front() {
		c := e.Value.(*conversation)
		if l.size <= l.maxSize && (l.maxAge == 0 || time.Since(c.At) < l.maxAge) {
			return
		}
		l.forget(c)
	}
}

// forget leaves the requests and ends that another conversation has absorbed.
func (l *Log) forget(c *conversation) {
	for _, id := range c.Requests {
		if r := l.requests[id]; r != nil && r.conversation == c {
			delete(l.requests, id)
		}
	}
	for _, end := range c.Ends {
		if l.byEnd[end] == c {
			delete(l.byEnd, end)
		}
	}
	for end := range c.Unsaved {
		if l.byUnsaved[end] == c {
			delete(l.byUnsaved, end)
		}
	}
	for _, end := range c.Saved {
		if l.bySaved[end] == c {
			delete(l.bySaved, end)
		}
	}
	for _, end := range c.Openings {
		delete(l.byOpening[end], c)
		if len(l.byOpening[end]) == 0 {
			delete(l.byOpening, end)
		}
	}
	l.conversations.Remove(c.element)
	l.size, c.size = l.size-c.size, 0
	l.conversationNotes.Of(c.Tenant).DeleteNote(c.key)
}

func (l *Log) each(visit func(*conversation)) {
	for e := l.conversations.Front(); e != nil; {
		c := e.Value.(*conversation)
		e = e.Next()
		visit(c)
	}
}

// Request is what ties a request to its conversation.
type Request struct {
	ID, Tenant, Salt string
	Model            string               // as the client named it
	Hashes           []history.PrefixHash // of its prompt
	// Turns has a hash of the prompt up to the end of each message. It depends on the tenant and the salt, and not on the model.
	Turns     []uint64
	Continues string // the id of the response that it follows, if any
	// Shared marks a prompt that is made for many conversations to begin with, and so is a turn of none.
	Shared bool
}

func responseEnd(tenant, id string) uint64 { return xxhash.Sum64String(tenant + "\x00" + id) }

// NoteRequest enters a request in its conversation, unless it is there already.
func (l *Log) NoteRequest(r Request) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.enter(r)
}

// noteKey sorts by time, so that a commit's new conversations share a few pages of the file. Scattered, each would rewrite its own.
func noteKey(began time.Time, id uint64) string {
	return strconv.FormatInt(began.UnixMicro(), 36) + "-" + strconv.FormatUint(id, 36)
}

// enter returns nil for a request that has been purged.
func (l *Log) enter(r Request) *request {
	id := xxhash.Sum64String(r.ID)
	if _, purged := l.purged[id]; purged || l.requests[id] != nil {
		return l.requests[id]
	}
	_, collected := l.collected[id]
	entry := &request{began: time.Now(), model: r.Model, shared: r.Shared || collected}
	var c *conversation
	var turns, repeated []uint64
	switch {
	case entry.shared:
	case r.Continues != "": // surer than the prompt, which may hold only the new message
		c = l.byEnd[responseEnd(r.Tenant, r.Continues)]
	default:
		turns = r.Turns
		c, repeated = l.join(turns)
	}
	continues := c != nil || r.Continues != "" || len(repeated) > 0 && repeated[0] != turns[len(turns)-1]
	if c == nil {
		c = &conversation{Tenant: r.Tenant, Salt: xxhash.Sum64String(r.Salt), Model: xxhash.Sum64String(r.Model), key: noteKey(entry.began, id)}
		c.element = l.conversations.PushBack(c)
	}
	c.Continued, entry.opening = c.Continued || continues, !continues
	l.noteTurns(c, turns, repeated, continues)
	entry.conversation, l.requests[id], c.Requests = c, entry, append(c.Requests, id)
	for len(c.Requests) > maxRequests {
		delete(l.requests, c.Requests[0])
		c.Requests = c.Requests[1:]
	}
	if len(r.Hashes) > 0 {
		entry.end = r.Hashes[len(r.Hashes)-1].Key
		c.Records.add(entry.end)
	}
	l.changed(c)
	return l.requests[id]
}

// NoteResponse records the id under which a request's reply is kept.
func (l *Log) NoteResponse(requestID, responseID string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	r := l.requests[xxhash.Sum64String(requestID)]
	if r == nil {
		return
	}
	c := r.conversation
	end := responseEnd(c.Tenant, responseID)
	if !c.Ends.has(end) {
		c.Ends.add(end)
		c.Responses, l.byEnd[end] = append(c.Responses, responseID), c
		l.changed(c)
	}
}

// NotePrompt records the tokens of a request's prompt, or of its start.
func (l *Log) NotePrompt(id string, prompt blocks.Chain, whole bool) {
	ends := blockEnds(prompt.Tokens, prompt.BlockTokens)
	l.mu.Lock()
	defer l.mu.Unlock()
	key := xxhash.Sum64String(id)
	chains, collected := l.collected[key]
	if collected && !slices.ContainsFunc(chains, func(c blocks.Chain) bool { return c.Namespace == prompt.Namespace }) {
		prompt.Tokens = slices.Clone(prompt.Tokens)
		l.collected[key] = append(chains, prompt)
	}
	r := l.use(id, prompt.Namespace, ends)
	if r == nil {
		return
	}
	if whole && !r.shared && len(prompt.Tokens) >= minPrompt {
		r.conversation.Prompts.add(ends[len(ends)-1])
		if r.opening {
			r.conversation.FirstPrompts.add(ends[len(ends)-1])
		}
	}
	l.changed(r.conversation)
}

// use returns nil if nothing may be saved for the request, or if it is a recomputation. Otherwise the caller calls changed.
func (l *Log) use(id string, ns blocks.Namespace, ends []uint64) *request {
	if l.noteRecomputed(id, func(c *conversation) {
		c.Prefixes.add(ends...)
		c.Spaces.add(ns.Root().Key)
	}) {
		return nil
	}
	plain, _ := ns.SplitVariant()
	r := l.enter(Request{ID: id, Tenant: ns.Tenant, Salt: plain.Salt})
	if r == nil || l.isPurged(id, ns.Fingerprint) {
		return nil
	}
	r.conversation.Prefixes.add(ends...)
	r.conversation.Spaces.add(ns.Root().Key)
	if l.models.noteName(ns.Tenant, ns.Fingerprint, r.model) {
		l.notes.SetNoteFunc(modelsNote, l.encoder(&l.models))
	}
	return r
}

// NoteSave records a chain that is about to be saved for a request.
func (l *Log) NoteSave(id string, c blocks.Chain) {
	ends := blockEnds(c.Tokens, c.BlockTokens)
	l.mu.Lock()
	defer l.mu.Unlock()
	if r := l.use(id, c.Namespace, ends); r != nil {
		l.changed(r.conversation)
	}
}

// NoteSaved records the keys of the nodes that a save has added, and why the disk then lacked some of its chain, or "".
func (l *Log) NoteSaved(id string, added []uint64, refused string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	r := l.requests[xxhash.Sum64String(id)]
	if r == nil {
		l.noteRecomputed(id, func(c *conversation) { c.Wrote.add(added...) })
		return
	}
	r.conversation.Wrote.add(added...)
	// The latest request for a prompt has the last word. One that saves rows and snapshots needs them all.
	if c := l.byUnsaved[r.end]; c != nil && (refused != "" || !r.refused) {
		delete(c.Unsaved, r.end)
		delete(l.byUnsaved, r.end)
		if c != r.conversation {
			l.changed(c)
		}
	}
	if refused != "" {
		r.conversation.noteUnsaved(r.end, refused)
		r.refused, l.byUnsaved[r.end] = true, r.conversation
	} else {
		r.conversation.Saved.add(r.end)
		l.bySaved[r.end] = r.conversation
	}
	l.changed(r.conversation)
}

// WasSaved reports whether the KV of the prompt with this last prefix hash has been on the disk.
func (l *Log) WasSaved(end uint64) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.bySaved[end] != nil
}

// WhyUnsaved is what NoteSaved was last told of the prompt with this last prefix hash.
func (l *Log) WhyUnsaved(end uint64) string {
	l.mu.Lock()
	defer l.mu.Unlock()
	if c := l.byUnsaved[end]; c != nil {
		return c.Unsaved[end]
	}
	return ""
}

// Collect keeps the prompts that are noted for a request, one for each namespace, until done returns them.
func (l *Log) Collect(id string) (done func() []blocks.Chain) {
	key := xxhash.Sum64String(id)
	l.mu.Lock()
	defer l.mu.Unlock()
	l.collected[key] = nil
	return func() []blocks.Chain {
		l.mu.Lock()
		defer l.mu.Unlock()
		defer delete(l.collected, key)
		return l.collected[key]
	}
}

// Likely returns how many of a chain's leading tokens are likely to be asked for again: all, if the request's
// conversation has come back before, and else those that another has used too. asked means that it is being collected.
func (l *Log) Likely(id string, c blocks.Chain) (tokens int, asked bool) {
	ends := blockEnds(c.Tokens, c.BlockTokens)
	l.mu.Lock()
	defer l.mu.Unlock()
	key := xxhash.Sum64String(id)
	_, asked = l.collected[key]
	r := l.requests[key]
	if r == nil {
		return 0, asked || l.again.byID[key].pinned
	}
	if asked || r.conversation.Continued || len(r.conversation.Repeated) > 0 {
		return len(c.Tokens), asked
	}
	shared := 0
	l.each(func(other *conversation) {
		for other.standsBeside(r.conversation) && shared < len(ends) && other.Prefixes.has(ends[shared]) {
			shared++
		}
	})
	return min(shared*c.BlockTokens, len(c.Tokens)), false
}

// standsBeside reports whether c is another conversation that could share KV with this one.
func (c *conversation) standsBeside(this *conversation) bool {
	return c != this && c.Tenant == this.Tenant && c.Salt == this.Salt
}

// Purged reports whether a request has been purged, with its conversation or, since it began, with this model.
func (l *Log) Purged(id, fingerprint string) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.isPurged(id, fingerprint)
}

func (l *Log) isPurged(id, fingerprint string) bool {
	key := xxhash.Sum64String(id)
	_, purged := l.purged[key]
	r := l.requests[key]
	return purged || l.again.withdrawn(key) || r != nil && r.began.Before(l.purgedModels[fingerprint])
}

// bar refuses the saves that the conversation's requests have yet to make.
func (l *Log) bar(c *conversation) {
	for _, id := range c.Requests {
		if r := l.requests[id]; r != nil && time.Since(r.began) < longestRequest {
			l.purged[id] = time.Now()
		}
	}
}

func (l *Log) dropOldBars() {
	maps.DeleteFunc(l.purged, func(_ uint64, at time.Time) bool { return time.Since(at) > longestRequest })
}

// PurgeTenant forgets one tenant's conversations or, given nil, everyone's.
func (l *Log) PurgeTenant(tenant *string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.dropOldBars()
	l.each(func(c *conversation) {
		if tenant == nil || c.Tenant == *tenant {
			l.bar(c)
			l.forget(c)
		}
	})
	l.models.forgetNames(tenant)
	l.notes.SetNoteFunc(modelsNote, l.encoder(&l.models))
}
