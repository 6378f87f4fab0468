package origin

import (
	"slices"

	"github.com/cespare/xxhash/v2"

	"rekindle/cache/internal/blocks"
)

// Purge is the removal of one conversation. It is not safe for concurrent use.
type Purge struct {
	// Kept is how many of its leading tokens stay, because a pin or another conversation has them too. Choose sets it.
	Kept int

	log     *Log
	whole   conversation           // a copy of the members, as one
	members []*conversation        // in the log
	alike   map[*conversation]bool // those that stay although they begin as it does
}

// BeginPurge refuses further saves for the request's conversation. It returns nil for an unknown request.
// The conversation stays known until Finish, so that a purge that has failed can be repeated.
func (l *Log) BeginPurge(requestID string) *Purge {
	l.mu.Lock()
	defer l.mu.Unlock()
	r := l.requests[xxhash.Sum64String(requestID)]
	if r == nil {
		return nil
	}
	l.dropOldBars()
	p := &Purge{log: l, whole: conversation{Tenant: r.conversation.Tenant, Salt: r.conversation.Salt}, alike: map[*conversation]bool{}}
	retries, staying := l.sameOpening(r.conversation)
	for _, c := range append(retries, r.conversation) {
		p.add(c)
	}
	// What follows a prompt that another has sent too need not be this conversation's.
	if len(staying) > 0 {
		p.whole.Prompts.remove(p.whole.FirstPrompts)
	}
	for _, c := range staying {
		p.alike[c] = true
		p.whole.Prompts.remove(c.Prompts)
		p.whole.Records.remove(c.Records)
	}
	return p
}

// Alike counts the conversations that stay although they have the same first request.
func (p *Purge) Alike() int { return len(p.alike) }

// add runs under the log's lock.
func (p *Purge) add(c *conversation) {
	p.log.bar(c)
	p.whole.absorb(c)
	p.members = append(p.members, c)
}

// Tenant is the conversation's.
func (p *Purge) Tenant() string { return p.whole.Tenant }

// Responses lists the ids of its kept replies.
func (p *Purge) Responses() []string { return p.whole.Responses }

// HasRecord reports whether the prefix record with this last hash is the conversation's.
func (p *Purge) HasRecord(end uint64) bool { return p.whole.Records.has(end) }

// Covers reports whether the conversation may have KV in a namespace.
func (p *Purge) Covers(ns blocks.Namespace) bool {
	plain, _ := ns.SplitVariant()
	return ns.Tenant == p.whole.Tenant && xxhash.Sum64String(plain.Salt) == p.whole.Salt
}

// Spaces lists the keys of the namespaces that it is known to have used.
func (p *Purge) Spaces() []uint64 { return p.whole.Spaces }

// Choose returns the nodes on the disk that only the conversation uses. gone has their keys, and
// those of such nodes among the shared tier's. With each go all that follow it.
func (p *Purge) Choose(disk Disk, shared []*blocks.Node, pins []blocks.Chain) (local []*blocks.Node, gone map[uint64]bool, err error) {
	if local, err = disk.explore(&p.whole); err != nil {
		return nil, nil, err
	}
	t, members := newTree(slices.Concat(local, shared), pins), len(p.members)
	others := p.gather(t)
	if len(p.members) > members { // the new ones may have branches of their own
		if local, err = disk.explore(&p.whole); err != nil {
			return nil, nil, err
		}
		t = newTree(slices.Concat(local, shared), pins)
	}
	gone = p.unshared(t, others)
	return slices.DeleteFunc(local, func(n *blocks.Node) bool { return !gone[n.Key] }), gone, nil
}

// unshared returns the keys of the conversation's nodes that no pin and none of the others use.
func (p *Purge) unshared(t *tree, others map[uint64]bool) map[uint64]bool {
	after, stays := p.afterPrompts(t), map[*prefix]bool{}
	for _, at := range slices.Backward(t.order) {
		// A prefix that the log does not know is another conversation's, from before the log or from another store.
		theirs := !after[at] && (!p.whole.Prefixes.has(at.hash) || others[at.hash])
		if at.pinned || theirs || stays[at] {
			stays[at], stays[at.parent] = true, true
		}
	}
	gone := map[uint64]bool{}
	for _, at := range t.order {
		// A snapshot at the end of the system prompt ends within a block, and other conversations go on from there.
		if stays[at] || at.begins(func(sibling *prefix) bool { return sibling.pinned || stays[sibling] && !after[at] }) {
			if p.whole.Prefixes.has(at.hash) {
				p.Kept = max(p.Kept, at.length)
			}
			continue
		}
		for _, key := range at.keys {
			gone[key] = true
		}
	}
	for _, n := range t.unplaced {
		if p.whole.Wrote.has(n.Key) {
			gone[n.Key] = true
		}
	}
	return gone
}

// afterPrompts marks the prefixes that hold one of the conversation's prompts whole. They are its later turns, whoever saved them.
func (p *Purge) afterPrompts(t *tree) map[*prefix]bool {
	after := map[*prefix]bool{}
	for _, at := range t.order {
		after[at] = after[at.parent]
		for hash := range at.hashes {
			if after[at] || p.whole.Prompts.has(hash) {
				after[at] = true
				break
			}
		}
	}
	return after
}

// gather adds the turns that only their tokens tie to the conversation, as those of a text
// completion or of a client that changed its API. It returns the prefixes that all the rest use.
func (p *Purge) gather(t *tree) (others map[uint64]bool) {
	l := p.log
	l.mu.Lock()
	defer l.mu.Unlock()
	var rest []*conversation
	byPrompt := map[uint64][]*conversation{}
	l.each(func(c *conversation) {
		if c.standsBeside(&p.whole) && !slices.Contains(p.members, c) {
			rest = append(rest, c)
			for _, prompt := range c.Prompts {
				byPrompt[prompt] = append(byPrompt[prompt], c)
			}
		}
	})
	prompting := func(where func(*prefix) bool) map[*conversation]bool {
		found := map[*conversation]bool{}
		for _, at := range t.order {
			if !where(at) {
				continue
			}
			for hash := range at.hashes {
				for _, c := range byPrompt[hash] {
					found[c] = true
				}
			}
		}
		return found
	}
	usedBy := func(which func(*conversation) bool) map[uint64]bool {
		used := map[uint64]bool{}
		for _, c := range rest {
			if which(c) {
				for _, hash := range c.Prefixes {
					used[hash] = true
				}
			}
		}
		return used
	}

	// An earlier prompt that a third conversation begins with too is a shared prefix, and no turn.
	after := p.afterPrompts(t)
	near := prompting(func(at *prefix) bool { return after[at] || p.whole.Prefixes.has(at.hash) })
	for c := range near {
		if len(c.Responses) > 0 { // tokens alone do not prove that a kept response is not someone else's
			p.alike[c] = true
		}
		if p.alike[c] {
			delete(near, c)
		}
	}
	third := usedBy(func(c *conversation) bool { return !near[c] })
	shared := prompting(func(at *prefix) bool { return third[at.hash] && !after[at] })
	for c := range near {
		if !shared[c] {
			p.add(c)
		}
	}
	return usedBy(func(c *conversation) bool { return !near[c] || shared[c] })
}

// Finish forgets the conversation.
func (p *Purge) Finish() {
	p.log.mu.Lock()
	defer p.log.mu.Unlock()
	for _, c := range p.members {
		p.log.forget(c)
	}
}
