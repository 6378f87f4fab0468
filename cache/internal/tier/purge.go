package tier

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"rekindle/cache/internal/blocks"
	"rekindle/cache/internal/history"
)

// Survey is all that the bucket holds of one tenant or of all, read for a purge that takes only part of
// it. Until Close this store uploads nothing. The methods of a nil Survey, for a store with no tier, do nothing.
type Survey struct {
	tier   *Tier
	packs  []surveyed
	err    error
	unlock []func()
}

type surveyed struct {
	listed
	packIndex
	unreadable bool // its index is missing or damaged
}

// Survey reads every index, also those that the catalog has no room for. Remove reports a failure.
func (t *Tier) Survey(ctx context.Context, tenant *string) *Survey {
	if t == nil {
		return nil
	}
	s := &Survey{tier: t}
	s.err = s.read(ctx, tenant)
	return s
}

func (s *Survey) read(ctx context.Context, tenant *string) error {
	t := s.tier
	if err := t.uploading.Acquire(ctx, 1); err != nil {
		return err
	}
	s.unlock = append(s.unlock, func() { t.uploading.Release(1) })
	if err := t.listing.Acquire(ctx, 1); err != nil {
		return err
	}
	s.unlock = append(s.unlock, func() { t.listing.Release(1) })
	packs, err := t.list(ctx, time.Time{})
	if err != nil {
		return err
	}
	packs = slices.DeleteFunc(packs, func(p listed) bool { return !p.id.belongsTo(tenant) })
	s.packs = make([]surveyed, len(packs))
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(blocks.Fetchers)
	for i, p := range packs {
		s.packs[i] = surveyed{listed: p, unreadable: true}
		if p.indexBytes == 0 {
			continue
		}
		group.Go(func() error {
			sealed := make([]byte, min(p.indexBytes, maxIndexBytes))
			if err := t.get(ctx, p.id.index(), 0, sealed); err != nil && !errors.Is(err, fs.ErrNotExist) {
				return err
			}
			index, err := decodePackIndex(sealed)
			s.packs[i] = surveyed{p, index, err != nil}
			return nil
		})
	}
	return group.Wait()
}

// Close lets uploads and listings go on.
func (s *Survey) Close() {
	if s == nil {
		return
	}
	for _, unlock := range s.unlock {
		unlock()
	}
}

// Err is why the survey is incomplete, or nil.
func (s *Survey) Err() error {
	if s == nil {
		return nil
	}
	return s.err
}

// NodesIn returns the nodes of the namespaces with these keys.
func (s *Survey) NodesIn(spaces map[uint64]bool) (nodes []*blocks.Node) {
	if s == nil {
		return nil
	}
	for _, p := range s.packs {
		for _, n := range p.Nodes {
			if spaces[n.Space] {
				nodes = append(nodes, n)
			}
		}
	}
	return nodes
}

// Models returns the model of each namespace that has nodes in the bucket, by the namespace's key.
func (s *Survey) Models() map[uint64]Model {
	models := map[uint64]Model{}
	if s == nil {
		return models
	}
	// The first release's packs do not name their models. Their prefix records give the namespaces without a salt.
	implied := map[uint64]Model{}
	for _, p := range s.packs {
		for _, r := range p.Records {
			implied[blocks.Namespace{Fingerprint: r.Fingerprint, Tenant: r.Tenant}.Root().Key] = Model{Fingerprint: r.Fingerprint}
		}
	}
	for _, p := range s.packs {
		for _, n := range p.Nodes {
			if m, named := p.Models[n.Space]; named {
				models[n.Space] = m
			} else if m, known := implied[n.Space]; known && models[n.Space].Label == "" {
				models[n.Space] = m
			}
		}
	}
	return models
}

// Remove takes nodes and prefix records out of the bucket. A pack never changes, so
// what else it holds is copied to a new one first. One that cannot be read is deleted.
func (s *Survey) Remove(ctx context.Context, node func(*blocks.Node) bool, record func(fingerprint string, end uint64) bool) error {
	if s == nil {
		return nil
	}
	t, err := s.tier, s.err
	goes := func(r history.Stored) bool { return record(r.Fingerprint, r.End()) }
	t.outbox.removeRecords(goes)
	t.catalog.hideAll(node)
	for i := 0; i < len(s.packs) && err == nil; i++ {
		p := s.packs[i]
		rest := p.packIndex
		rest.Nodes, rest.Records = slices.DeleteFunc(slices.Clone(p.Nodes), node), slices.DeleteFunc(slices.Clone(p.Records), goes)
		if !p.unreadable && len(rest.Nodes) == len(p.Nodes) && len(rest.Records) == len(p.Records) {
			continue
		}
		if len(rest.Nodes)+len(rest.Records) > 0 {
			err = t.copyPack(ctx, p.id, rest)
		}
		if err == nil {
			err = t.delete(ctx, []listed{p.listed})
		}
	}
	if err != nil {
		return stillShared(err)
	}
	return nil
}

func stillShared(err error) error {
	return fmt.Errorf("the disk is purged, but the shared tier is not: %w; purge again when the bucket answers", err)
}

// copyPack uploads a part of a pack as a new one. A payload that is damaged or missing is not worth keeping, and is no error.
func (t *Tier) copyPack(ctx context.Context, from packID, part packIndex) error {
	var pieces []blocks.Extent
	for _, n := range part.Nodes {
		pieces = append(pieces, n.Pieces(string(from))...)
	}
	var fetchErr error
	err := t.put(ctx, from.renewed(), part, func(ctx context.Context, w io.Writer) error {
		buffer := make([]byte, blocks.PieceBytes)
		for i := 0; i < len(pieces) && fetchErr == nil; i++ {
			data := buffer[:pieces[i].Size]
			fetchErr = t.Fetch(ctx, pieces[i:i+1], data)
			if fetchErr == nil {
				if _, err := w.Write(data); err != nil {
					return err
				}
			}
		}
		return fetchErr
	})
	if errors.Is(fetchErr, fs.ErrNotExist) || errors.As(fetchErr, &blocks.DamagedError{}) {
		return nil
	}
	return err
}

func (o *outbox) removeRecords(goes func(history.Stored) bool) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.records = slices.DeleteFunc(o.records, func(s *history.Stored) bool { return goes(*s) })
	o.recordBytes = 0
	for _, s := range o.records {
		o.recordBytes += s.Cost()
	}
}

// hideAll takes nodes out of sight, so that none is fetched even if the bucket cannot be changed now.
func (c *catalog) hideAll(which func(*blocks.Node) bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, n := range c.nodes {
		if which(n.Node) {
			c.unlink(n.Node)
		}
	}
}
