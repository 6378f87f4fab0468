package cache

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"rekindle/cache/internal/archive"
	"rekindle/cache/internal/blocks"
	"rekindle/cache/internal/budget"
)

// maxPinnedTokens bounds the chains of an import's pins together, since each is kept whole in memory.
const maxPinnedTokens = 1 << 24

// ExportHeaderBytes is how much of a file CheckExport needs.
const ExportHeaderBytes = archive.HeaderBytes

// CheckExport refuses a file that Import would refuse for its first bytes, or for its length unless that is negative.
// It returns the length that the file should have.
func CheckExport(start []byte, length int64) (int64, error) {
	header, err := archive.ReadHeader(start)
	if err == nil && length >= 0 {
		err = header.CheckLength(length)
	}
	return header.FileBytes, refuseFile(err)
}

// VerifyExport reads a whole file, and refuses it if it is not sound.
func VerifyExport(source io.Reader) error {
	file, err := archive.NewReader(source)
	if err == nil {
		err = file.VerifyRest(io.Discard)
	}
	return refuseFile(err)
}

func refuseFile(err error) error {
	if why, ok := errors.AsType[archive.Error](err); ok {
		return budget.Refuse("%s", why)
	}
	return err
}

// ImportOptions say whose an import is.
type ImportOptions struct {
	Tenant string
	Pin    string // pins all of the file under this name, in place of the file's own pins
	// WithinDefaults is for a store that was opened without its limits, so that it evicts nothing.
	// The import must then keep it within the default size, and leave the default room on its disk.
	WithinDefaults bool
	// Verified means that the file has passed VerifyExport.
	Verified bool
}

// Fit says what this store's engines make of an import.
type Fit string

// The fits.
const (
	Fits       Fit = "fits"       // an engine can restore it
	Recomputed Fit = "recomputed" // an engine has the same model, and can compute its tokens
	NoEngine   Fit = "no_engine"  // none has run on this store, so there is nothing to compare it with
)

// Imported is the result of an import.
type Imported struct {
	Contents
	Tenant   string `json:"tenant"`
	NewBytes int64  `json:"new_bytes"` // of the KV that the store lacked
	Fit      Fit    `json:"fit"`
	Changes  string `json:"changes,omitempty"` // why it must be recomputed
}

// Import verifies and stores a file that Export wrote: all of it or, after any failure or a kill, none. A file that
// is not sound, that is for another model, or that does not fit the limits is refused. Nothing is evicted for a file that is not sound.
func (s *Store) Import(ctx context.Context, source io.Reader, opts ImportOptions) (result Imported, err error) {
	file, err := archive.NewReader(source)
	if err != nil {
		return result, refuseFile(err)
	}
	if opts.Pin != "" {
		file.Pins = []archive.Pin{{Name: opts.Pin, Ends: endsOf(file.Nodes)}}
	}
	result = Imported{Contents: contentsOf(&file.Manifest, file.FileBytes), Tenant: opts.Tenant}
	if result.Fit, result.Changes, err = s.fitOf(&file.Manifest, result.Models); err != nil {
		return result, err
	}
	spaces, err := s.localSpaces(&file.Manifest, opts.Tenant)
	if err != nil {
		return result, err
	}
	in := budget.Import{Tenant: opts.Tenant, Source: file, Nodes: link(file.Nodes, spaces), AfterCommit: s.opts.afterImportCommit}
	in.Latest = latestChains(file.Nodes, in.Nodes, spaces)
	if in.Pins, err = s.pinsOf(&file.Manifest, spaces, opts.Tenant); err != nil {
		return result, err
	}
	if opts.WithinDefaults {
		in.Admit = s.admitWithinDefaults
	}
	if !opts.Verified {
		rest := &spool{store: s, reader: file}
		defer rest.remove()
		in.VerifyRest = rest.fill
	}
	s.history.Flush() // KV must not outlive a kill without its model
	if result.NewBytes, err = s.budget.Import(ctx, in); err != nil {
		return result, refuseFile(err)
	}
	s.RecomputeImported()
	return result, nil
}

// fitOf refuses a file if this store's engines are known, and none has any model of it.
func (s *Store) fitOf(m *archive.Manifest, labels []string) (fit Fit, changes string, err error) {
	served := s.ModelsOf("")
	if len(served) == 0 {
		return NoEngine, "", nil
	}
	for _, space := range m.Spaces {
		for _, here := range served {
			switch {
			case space.Model == archive.None:
				if slices.Contains(here.StoredUnder(), space.Fingerprint) {
					return Fits, "", nil
				}
			case m.Models[space.Model].Fits(here):
				return Fits, "", nil
			case m.Models[space.Model].SameModel(here):
				fit, changes = Recomputed, m.Models[space.Model].Changes(here)
			}
		}
	}
	if fit != "" {
		return fit, changes, nil
	}
	have := collect(served, func(m Model) string { return fmt.Sprintf("%q", withoutFolder(m.Label)) })
	difference := ""
	if len(m.Models) > 0 && len(served) == 1 {
		difference = fmt.Sprintf(" (%.200s)", m.Models[0].Changes(served[0]))
	}
	return "", "", budget.Refuse("the file is for another model, %.200q, and this store's engines have %.400s%s; run that model here once, and import again",
		strings.Join(labels, ", "), strings.Join(slices.Compact(slices.Sorted(slices.Values(have))), ", "), difference)
}

// localSpaces enters the file's models in the table, and returns an empty chain in this store's namespace for each of its spaces.
func (s *Store) localSpaces(m *archive.Manifest, tenant string) (spaces []Chain, err error) {
	local := make([]Model, len(m.Models))
	for i, foreign := range m.Models {
		if local[i], err = s.AddModel(foreign); err != nil {
			return nil, err
		}
	}
	for _, space := range m.Spaces {
		ns := Namespace{Fingerprint: space.Fingerprint, Tenant: tenant, Salt: space.Salt, Label: space.Label}
		if space.Model != archive.None {
			renamed, ok := m.Models[space.Model].Rename(ns, local[space.Model])
			if !ok {
				return nil, budget.Refuse("the file is damaged (it has KV of a model that it does not describe); export it again")
			}
			ns = renamed
			ns.Label = local[space.Model].Label
		}
		spaces = append(spaces, Chain{Namespace: ns, BlockTokens: space.BlockTokens})
	}
	return spaces, nil
}

// link gives the nodes their keys in this store.
func link(nodes []archive.Node, spaces []Chain) []*blocks.Node {
	roots := collect(spaces, func(c Chain) blocks.Link { return c.Namespace.Root() })
	linked := make([]*blocks.Node, len(nodes))
	for i, n := range nodes {
		parent := roots[n.Space]
		if n.Parent != archive.None {
			parent = linked[n.Parent].Link
		}
		linked[i] = &blocks.Node{
			Link: parent.Child(n.Kind, n.Tokens), Kind: n.Kind, Parent: parent.Key, Space: roots[n.Space].Key,
			Size: n.Size, Sums: n.Sums, Tokens: n.Tokens,
		}
	}
	return linked
}

// endsOf lists the nodes that nothing follows.
func endsOf(nodes []archive.Node) (ends []int) {
	followed := make([]bool, len(nodes))
	for _, n := range nodes {
		if n.Parent != archive.None {
			followed[n.Parent] = true
		}
	}
	for i := range nodes {
		if !followed[i] {
			ends = append(ends, i)
		}
	}
	return ends
}

// pathTo lists the nodes of the chain with this end, from its start.
func pathTo(nodes []archive.Node, end int) (path []int) {
	for at := end; at != archive.None; at = nodes[at].Parent {
		path = append(path, at)
	}
	slices.Reverse(path)
	return path
}

// latestChains lists those that each namespace is to remember, for prewarming and recomputing.
func latestChains(nodes []archive.Node, linked []*blocks.Node, spaces []Chain) (latest []blocks.Batch) {
	counts := map[int]int{}
	for _, end := range slices.Backward(endsOf(nodes)) {
		space := nodes[end].Space
		if counts[space]++; counts[space] <= blocks.MaxHeads {
			latest = append(latest, blocks.Batch{Chain: spaces[space], Path: collect(pathTo(nodes, end), func(i int) uint64 { return linked[i].Key })})
		}
	}
	slices.Reverse(latest)
	return latest
}

// pinsOf refuses a pin that would take the place of another tenant's.
func (s *Store) pinsOf(m *archive.Manifest, spaces []Chain, tenant string) (pins []budget.NewPin, err error) {
	left := maxPinnedTokens
	for _, pin := range m.Pins {
		if err := CheckPinName(pin.Name); err != nil {
			return nil, err
		}
		taken := slices.ContainsFunc(s.Pins(), func(p Pin) bool { return p.Name == pin.Name && p.Chains[0].Namespace.Tenant != tenant })
		if taken {
			return nil, budget.Refuse("another tenant has a pin named %q; give this one another name with --pin", pin.Name)
		}
		var chains []Chain
		for _, end := range pin.Ends {
			c := spaces[m.Nodes[end].Space]
			c.Namespace = c.Namespace.WithoutTurns()
			for _, i := range pathTo(m.Nodes, end) {
				c.Tokens = append(c.Tokens, m.Nodes[i].Tokens...)
			}
			if chains, left = append(chains, c), left-len(c.Tokens); left < 0 {
				return nil, budget.Refuse("the prompts of the pin %q have over %d tokens together; pin less", pin.Name, maxPinnedTokens)
			}
		}
		pins = append(pins, budget.NewPin{Name: pin.Name, Chains: longest(chains)})
	}
	return pins, nil
}

func (s *Store) admitWithinDefaults(bytes int64) error {
	disk, size := budget.MeasureDisk(s.opts.Dir, 0), s.orDefaultSize(0)
	room := size - size/10 - s.blocks.File.Size()
	if disk.Total > 0 {
		room = min(room, disk.Free-disk.MinFree)
	}
	if bytes <= room {
		return nil
	}
	return budget.Refuse("the import needs %s, and the default cache.max_size and cache.min_free leave room for %s; give the store's --config, or start its proxy, so that the import may evict",
		inUnits(bytes), inUnits(max(room, 0)))
}
