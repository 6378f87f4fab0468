package budget

import (
	"fmt"
	"maps"
	"slices"

	"rekindle/cache/internal/blocks"
)

// The methods here run under the write lock.

// pin is a record, and where its chains are in the file.
type pin struct {
	PinRecord
	nodes map[uint64]pinnedNode
	whole bool
	// released, if set, names chains that are not held.
	released func(blocks.Chain) bool
}

type pinnedNode struct {
	tenant string
	cost   int64
}

func (p *pin) bytes() (sum int64) {
	for _, n := range p.nodes {
		sum += n.cost
	}
	return sum
}

// locate finds the pin's nodes.
func (b *Budget) locate(p *pin) {
	p.nodes, p.whole = map[uint64]pinnedNode{}, true
	for _, c := range p.Chains {
		if p.released != nil && p.released(c.Chain) {
			continue
		}
		rows := b.store.Match(c.First(c.Rows))
		for _, block := range rows {
			p.nodes[block.Node().Key] = pinnedNode{c.Namespace.Tenant, block.Node().Cost()}
		}
		missing := slices.Clone(c.Snapshots)
		for _, in := range c.WithTurns() {
			found, path := b.store.Snapshots(in)
			for _, snapshot := range found {
				at := slices.Index(missing, snapshot.Tokens)
				if at < 0 {
					continue
				}
				missing = slices.Delete(missing, at, at+1)
				p.nodes[snapshot.Node().Key] = pinnedNode{c.Namespace.Tenant, snapshot.Node().Cost()}
				for _, key := range path[:min(snapshot.Tokens/c.BlockTokens, len(path))] {
					p.nodes[key] = pinnedNode{c.Namespace.Tenant, new(blocks.Node).Cost()}
				}
			}
		}
		p.whole = p.whole && rows.Tokens() == c.Rows && len(missing) == 0
	}
}

// holds are the pins that fit. A node that several of them share counts once.
type holds struct {
	budget   *Budget
	pins     []*pin
	nodes    map[uint64]pinnedNode
	byTenant map[string]int64
	total    int64
}

// admit takes the pins that fit, in order. Only a lowered size or quota, or a disk that has filled, leaves one out.
func (b *Budget) admit(pins []*pin) holds {
	h := holds{budget: b, nodes: map[uint64]pinnedNode{}, byTenant: map[string]int64{}}
	for _, p := range pins {
		if h.refuse(p, max(p.Needs-p.bytes(), 0)) != nil { // one that has been evicted fits no better for that
			continue
		}
		for tenant, cost := range h.added(p) {
			h.byTenant[tenant] += cost
			h.total += cost
		}
		h.pins = append(h.pins, p)
		maps.Copy(h.nodes, p.nodes)
	}
	return h
}

func (h holds) has(key uint64) bool {
	_, held := h.nodes[key]
	return held
}

// added is what p costs beyond the holds, by tenant.
func (h holds) added(p *pin) map[string]int64 {
	costs := map[string]int64{}
	for key, n := range p.nodes {
		if !h.has(key) {
			costs[n.tenant] += n.cost
		}
	}
	return costs
}

// refuse returns nil if p fits beside the holds, with the bytes that it still lacks.
func (h holds) refuse(p *pin, lacking int64) error {
	tooLarge := func(needed, room, taken int64, limit, setting string) error {
		others := ""
		if taken > 0 {
			others = fmt.Sprintf(" beside the %s of other pins", size(taken))
		}
		return Refuse("the pin %q needs %s, and %s has room for %s%s; raise %s, or pin less", p.Name, size(needed), limit, size(room-taken), others, setting)
	}
	costs, total := h.added(p), int64(0)
	if len(p.Chains) > 0 {
		costs[p.Chains[0].Namespace.Tenant] += lacking
	}
	for tenant, cost := range costs {
		total += cost
		if quota := h.budget.opts.Quotas[tenant]; quota > 0 && h.byTenant[tenant]+cost > quota {
			return tooLarge(cost, quota, h.byTenant[tenant], fmt.Sprintf("the quota of tenant %q", tenant), "the quota")
		}
	}
	if room := h.budget.maxCost(); h.total+total > room {
		if file := h.budget.store.File; file.Room() < file.Limit() {
			return tooLarge(total, room, h.total, "the store's disk", "the disk's free space")
		}
		return tooLarge(total, room, h.total, "the store", "cache.max_size")
	}
	return nil
}

// releasePins leaves every node free to be removed, until holdPins.
func (b *Budget) releasePins() {
	for key, n := range b.held.nodes {
		b.indexFor(n.tenant).Release(key)
	}
	b.held = holds{}
}

// holdPins makes the indexes spare the pins that fit, and only those.
func (b *Budget) holdPins() {
	now := b.admit(slices.Concat(b.pins, b.passing))
	if !maps.Equal(now.nodes, b.held.nodes) {
		for key, n := range now.nodes {
			b.indexFor(n.tenant).Hold(key)
		}
		b.releasePins()
	}
	b.held = now
	b.publishPins()
}

// relocatePins is holdPins after the file may have lost what a pin held or, if not all, only gained what one lacked.
func (b *Budget) relocatePins(all bool) {
	for _, p := range b.pins {
		if all || !p.whole {
			b.locate(p)
		}
	}
	if all {
		b.forgetLostHolds()
	}
	b.holdPins()
}

// mendPins holds at once what a save has brought back of a pin.
func (b *Budget) mendPins(saved blocks.Namespace) {
	near := func(c PinnedChain) bool {
		return c.Namespace.Fingerprint == saved.Fingerprint && c.Namespace.Tenant == saved.Tenant
	}
	if slices.ContainsFunc(b.pins, func(p *pin) bool { return !p.whole && slices.ContainsFunc(p.Chains, near) }) {
		b.relocatePins(false)
	}
}

func (b *Budget) publishPins() {
	statuses := make([]PinStatus, len(b.pins))
	for i, p := range b.pins {
		statuses[i] = PinStatus{PinRecord: p.PinRecord, Whole: p.whole, Held: slices.Contains(b.held.pins, p), Bytes: p.bytes()}
	}
	b.pinStatus.Store(&statuses)
}

// pinnedKeys are those that the pins' nodes have, or would have if the file held them.
func (b *Budget) pinnedKeys() (keys []uint64) {
	for _, p := range b.pins {
		for _, c := range p.Chains {
			for _, st := range c.First(c.Rows).Steps(blocks.KindBlock) {
				keys = append(keys, st.Self.Key)
			}
			for _, at := range c.Snapshots {
				for _, in := range c.First(at).WithTurns() {
					keys = append(keys, in.SnapshotKey())
				}
			}
		}
	}
	return keys
}
