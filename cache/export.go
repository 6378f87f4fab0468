package cache

import (
	"bufio"
	"cmp"
	"context"
	"fmt"
	"io"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"rekindle/cache/internal/archive"
	"rekindle/cache/internal/blocks"
	"rekindle/cache/internal/budget"
	"rekindle/cache/internal/tier"
)

// Selection names what to export: one pin, one conversation by the id of any of its requests, or all that one tenant has of a model.
type Selection struct{ Pin, Conversation, Model, Tenant string }

// Contents sums up an exported file.
type Contents struct {
	Models    []string `json:"models"`
	Pins      []string `json:"pins"`
	Tokens    int      `json:"tokens"`
	Blocks    int      `json:"blocks"`
	Snapshots int      `json:"snapshots"`
	Bytes     int64    `json:"bytes"` // of the file
	// LeftOut counts the tokens of a pin that the receiver must compute, because their state stands on a block that is another prompt's too.
	LeftOut int `json:"left_out,omitempty"`
}

func contentsOf(m *archive.Manifest, fileBytes int64) Contents {
	c := Contents{Models: collect(m.Spaces, func(s archive.Space) string { return s.Label }), Pins: []string{}, Bytes: fileBytes}
	c.Models = slices.Compact(slices.Sorted(slices.Values(c.Models)))
	for _, pin := range m.Pins {
		c.Pins = append(c.Pins, pin.Name)
	}
	depths, furthest := make([]int, len(m.Nodes)), 0
	for i, n := range m.Nodes {
		if depths[i] = len(n.Tokens); n.Parent != archive.None {
			depths[i] += depths[n.Parent]
		}
		switch n.Kind {
		case blocks.KindBlock:
			c.Blocks, c.Tokens = c.Blocks+1, c.Tokens+len(n.Tokens)
		case blocks.KindSnapshot:
			c.Snapshots, furthest = c.Snapshots+1, max(furthest, depths[i])
		}
	}
	c.Tokens = cmp.Or(c.Tokens, furthest)
	return c
}

// Export is a file that is ready to be written. Its KV is not evicted until Close.
type Export struct {
	Contents
	store    *Store
	head     []byte
	selected budget.Selection
}

// Export chooses KV from the disk. It takes no block that has tokens of another prompt. A selection that finds nothing is refused.
func (s *Store) Export(ctx context.Context, what Selection) (*Export, error) {
	picker := &picker{store: s, pinEnds: map[string][]uint64{}}
	selected, err := s.budget.Select(ctx, func(spaces map[uint64]Namespace, tree blocks.Walker) ([]uint64, error) {
		switch {
		case what.Pin != "":
			return picker.pin(what.Pin)
		case what.Conversation != "":
			return picker.conversation(what.Conversation, spaces, tree)
		}
		return picker.model(what.Model, what.Tenant, spaces, tree)
	})
	if err != nil {
		return nil, err
	}
	manifest := s.describe(selected, picker.pinEnds)
	head, fileBytes, err := manifest.Encode()
	if err != nil {
		selected.Release()
		return nil, refuseFile(err)
	}
	e := &Export{contentsOf(manifest, fileBytes), s, head, selected}
	e.LeftOut = picker.leftOut
	return e, nil
}

// Write streams the file, and verifies each byte on its way. After an error, what w received is a file that an import refuses.
func (e *Export) Write(ctx context.Context, to io.Writer) error {
	if _, err := to.Write(e.head); err != nil {
		return err
	}
	var pieces []blocks.Extent
	for _, n := range e.selected.Nodes {
		pieces = append(pieces, n.Pieces("")...)
	}
	w := bufio.NewWriterSize(to, 128<<10) // for small blocks; large ones pass it by
	_, err := e.store.blocks.Read(ctx, pieces, nil, func(_ int, piece []byte) error {
		_, err := w.Write(piece)
		return err
	})
	if AlreadyCounted(err) {
		return fmt.Errorf("%w; export again to get what is left", err)
	}
	return cmp.Or(err, w.Flush())
}

// Close must be called once.
func (e *Export) Close() { e.selected.Release() }

// describe makes the manifest, which has neither the tenant nor the keys that are made from it.
func (s *Store) describe(selected budget.Selection, pinEnds map[string][]uint64) *archive.Manifest {
	m, spaceAt, nodeAt := &archive.Manifest{}, map[uint64]int{}, map[uint64]int{}
	for i, n := range selected.Nodes {
		if _, known := spaceAt[n.Space]; !known {
			spaceAt[n.Space], m.Spaces = len(m.Spaces), append(m.Spaces, s.describeSpace(m, selected.Spaces[n.Space]))
		}
		parent, follows := nodeAt[n.Parent]
		if !follows {
			parent = archive.None
		}
		nodeAt[n.Key] = i
		m.Nodes = append(m.Nodes, archive.Node{Kind: n.Kind, Space: spaceAt[n.Space], Parent: parent, Tokens: n.Tokens, Size: n.Size, Sums: n.Sums})
	}
	for _, name := range slices.Sorted(maps.Keys(pinEnds)) {
		m.Pins = append(m.Pins, archive.Pin{Name: name, Ends: collect(pinEnds[name], func(key uint64) int { return nodeAt[key] })})
	}
	return m
}

// describeSpace adds the chain's model to the manifest, unless it is there.
func (s *Store) describeSpace(m *archive.Manifest, c Chain) archive.Space {
	ns := c.Namespace
	space := archive.Space{Model: archive.None, Fingerprint: ns.Fingerprint, Salt: ns.Salt, Label: withoutFolder(ns.Label), BlockTokens: c.BlockTokens}
	model, _ := s.Model(ns.Fingerprint)
	if _, has := model.Rename(ns, model); !has {
		return space
	}
	space.Model = slices.IndexFunc(m.Models, func(other Model) bool { return other.Fingerprint() == model.Fingerprint() })
	if space.Model < 0 {
		model.Label = withoutFolder(model.Label)
		space.Model, m.Models = len(m.Models), append(m.Models, model)
	}
	return space
}

// withoutFolder keeps the sender's folders out of the label of a model that is named by its file.
func withoutFolder(label string) string {
	if filepath.IsAbs(label) {
		return filepath.Base(label)
	}
	return label
}

// picker finds the keys of the ends of the chains to export, while nothing writes.
type picker struct {
	store   *Store
	pinEnds map[string][]uint64
	leftOut int
}

// along finds the rows and the snapshots that hold nothing but a prefix of c. A block's bytes are the engine's, so one
// that goes on with other tokens cannot be cut, and is left out. So are the snapshots that would need its rows.
func (p *picker) along(c budget.PinnedChain, wanted func(position int) bool) (ends []uint64, leftOut int) {
	rows := p.store.blocks.Match(c.Chain)
	hasRows, reach := len(rows) > 0, rows.Tokens()
	if last := len(rows) - 1; hasRows && rows[last].Used < rows[last].Tokens && rows[last].Node().Key != c.OwnEnd {
		rows = rows[:last]
	}
	if len(rows) > 0 {
		ends = append(ends, rows[len(rows)-1].Node().Key)
	}
	kept, lost := 0, 0
	for _, in := range c.WithTurns() {
		found, _ := p.store.blocks.Snapshots(in)
		for _, snapshot := range found {
			switch at := snapshot.Tokens; {
			case !wanted(at) || hasRows && at > reach:
			case hasRows && at > rows.Tokens():
				lost = max(lost, at)
			default:
				ends, kept = append(ends, snapshot.Node().Key), max(kept, at)
			}
		}
	}
	return ends, max(lost-kept, 0)
}

func (p *picker) addPin(pin budget.PinStatus, in func(Namespace) bool) {
	for _, c := range pin.Chains {
		if !in(c.Namespace) {
			continue
		}
		ends, leftOut := p.along(c, func(at int) bool { return slices.Contains(c.Snapshots, at) })
		if p.leftOut = max(p.leftOut, leftOut); len(ends) > 0 {
			p.pinEnds[pin.Name] = append(p.pinEnds[pin.Name], ends...)
		}
	}
}

func (p *picker) pin(name string) ([]uint64, error) {
	pins := p.store.budget.Pins()
	at := slices.IndexFunc(pins, func(pin budget.PinStatus) bool { return pin.Name == name })
	if at < 0 {
		return nil, budget.Refuse("there is no pin named %.200q; `rekindle cache ls` lists the pins", name)
	}
	if p.addPin(pins[at], func(Namespace) bool { return true }); !pins[at].Whole || len(p.pinEnds) == 0 {
		return nil, budget.Refuse("the store lacks a part of the pin %q; warm it again, and then export it", name)
	}
	return p.pinEnds[name], nil
}

func (p *picker) conversation(requestID string, spaces map[uint64]Namespace, tree blocks.Walker) (ends []uint64, err error) {
	used, known := p.store.origins.UsedBy(requestID)
	if !known {
		return nil, budget.Refuse("the store knows no request %.80q; give the X-Request-Id of a reply from this proxy. One that was purged, that is long past or that was never stored is not known", requestID)
	}
	var branches []Chain
	for _, root := range used.Spaces {
		found, err := used.Branches(root, tree.Children)
		if err != nil {
			return nil, err
		}
		for _, tokens := range found {
			branches = append(branches, Chain{Namespace: spaces[root].WithoutTurns(), BlockTokens: p.store.blocks.BlockTokens(root), Tokens: tokens})
		}
	}
	// The snapshot after a system prompt may have been saved by another conversation, so each branch is looked up anew.
	for _, c := range longest(branches) {
		found, _ := p.along(budget.PinnedChain{Chain: c}, func(int) bool { return true })
		ends = append(ends, found...)
	}
	if len(ends) == 0 {
		return nil, budget.Refuse("the store has no KV of the conversation of %.80q: it was too short, or has been evicted", requestID)
	}
	return ends, nil
}

// longest leaves out each chain that another in its namespace begins with.
func longest(chains []Chain) (kept []Chain) {
	space := func(a, b Chain) int {
		return cmp.Or(cmp.Compare(a.Namespace.Fingerprint, b.Namespace.Fingerprint), cmp.Compare(a.Namespace.Salt, b.Namespace.Salt))
	}
	slices.SortFunc(chains, func(a, b Chain) int { return cmp.Or(space(a, b), slices.Compare(a.Tokens, b.Tokens)) })
	for i, c := range chains {
		if i+1 == len(chains) || space(c, chains[i+1]) != 0 || SharedTokens(c.Tokens, chains[i+1].Tokens) < len(c.Tokens) {
			kept = append(kept, c)
		}
	}
	return kept
}

func (p *picker) model(name, tenant string, spaces map[uint64]Namespace, tree blocks.Walker) (ends []uint64, err error) {
	var known []tier.Model
	for _, ns := range spaces {
		known = append(known, tier.Model{Fingerprint: ns.Fingerprint, Label: ns.Label})
	}
	models, err := p.store.modelsNamed(name, known, "exported")
	if err != nil {
		return nil, err
	}
	ofModel := func(ns Namespace) bool {
		return slices.ContainsFunc(models, func(m tier.Model) bool { return m.Fingerprint == ns.Fingerprint })
	}
	chosen := func(ns Namespace) bool { return ofModel(ns) && ns.Tenant == tenant }
	others := map[string]bool{}
	for _, root := range slices.Sorted(maps.Keys(spaces)) {
		if ns := spaces[root]; chosen(ns) {
			found, err := tree.Ends(root)
			if err != nil {
				return nil, err
			}
			ends = append(ends, found...)
		} else if ofModel(ns) {
			others[fmt.Sprintf("%q", ns.Tenant)] = true
		}
	}
	if len(ends) == 0 {
		return nil, budget.Refuse("a file holds one tenant's KV, and the store has that of %.200q only for %s; name one with --tenant", name, strings.Join(slices.Sorted(maps.Keys(others)), ", "))
	}
	for _, pin := range p.store.budget.Pins() {
		p.addPin(pin, chosen)
	}
	p.leftOut = 0 // every block goes
	return ends, nil
}
