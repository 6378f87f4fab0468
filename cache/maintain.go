package cache

import (
	"cmp"
	"context"
	"errors"
	"os"
	"slices"
	"time"

	bolt "go.etcd.io/bbolt"
)

const compactSuffix = ".compacting"

// Holding is what the store has for one namespace, with all its variants.
type Holding struct {
	Model       string    `json:"model"`
	Fingerprint string    `json:"fingerprint"`
	Tenant      string    `json:"tenant"`
	Salted      bool      `json:"salted"`
	Blocks      int       `json:"blocks"`
	Snapshots   int       `json:"snapshots"`
	Tokens      int       `json:"tokens"`
	Bytes       int64     `json:"bytes"`
	LastUsed    time.Time `json:"last_used"`
}

// List sums up each namespace, most recently used first.
func (s *Store) List(ctx context.Context) ([]Holding, error) {
	byRoot, bySpace, pathTokens := map[link]*Holding{}, map[uint64]*Holding{}, map[*Holding]int{}
	err := s.inspect(ctx, func(tx *bolt.Tx) error {
		spaces, err := allSpaces(tx)
		if err != nil {
			return err
		}
		for key, sp := range spaces {
			ns := sp.namespace().WithVariant("")
			h := cmp.Or(byRoot[ns.root()], &Holding{Fingerprint: ns.Fingerprint, Tenant: ns.Tenant, Salted: ns.Salt != ""})
			if !sp.Used.Before(h.LastUsed) {
				h.Model, h.LastUsed = sp.Label, sp.Used
			}
			byRoot[ns.root()], bySpace[key] = h, h
		}
		return eachNode(tx, func(n *node) error {
			h := cmp.Or(bySpace[n.space], &Holding{})
			h.Bytes += n.size
			switch n.kind {
			case kindBlock:
				h.Blocks, h.Tokens = h.Blocks+1, h.Tokens+len(n.tokens)
			case kindSnapshot:
				h.Snapshots, pathTokens[h] = h.Snapshots+1, pathTokens[h]+len(n.tokens)
			case kindPath:
				pathTokens[h] += len(n.tokens)
			}
			return ctx.Err()
		})
	})
	holdings := []Holding{}
	for _, h := range byRoot {
		h.Tokens = cmp.Or(h.Tokens, pathTokens[h]) // snapshots that stand on blocks add no tokens
		holdings = append(holdings, *h)
	}
	slices.SortFunc(holdings, func(a, b Holding) int { return b.LastUsed.Compare(a.LastUsed) })
	return holdings, err
}

// inspect reads a file whose structure has been checked.
func (s *Store) inspect(ctx context.Context, read func(*bolt.Tx) error) error {
	s.beginUpkeep()
	err := s.catchUp(ctx)
	s.doneWriting()
	if err != nil {
		return err
	}
	return s.db.view(func(_ *handle, tx *bolt.Tx) error { return read(tx) })
}

// Verdict is the result of Verify.
type Verdict struct {
	Checked      int   `json:"checked"` // blocks and snapshots
	Bytes        int64 `json:"bytes"`
	Damaged      int   `json:"damaged"`       // now removed, with all that followed them
	DamagedFiles int64 `json:"damaged_files"` // repaired or begun again since the last Verify, or since Open
}

// Verify checks the file's structure and every checksum, and removes what fails.
func (s *Store) Verify(ctx context.Context) (v Verdict, err error) {
	s.writing.Lock()
	s.checked = nil
	s.writing.Unlock()
	var nodes []*node
	err = s.inspect(ctx, func(tx *bolt.Tx) error {
		return eachNode(tx, func(n *node) error {
			if n.tokens = nil; n.kind != kindPath {
				nodes = append(nodes, n)
			}
			return ctx.Err()
		})
	})
	for _, n := range nodes {
		if err != nil {
			break
		}
		_, err = s.readAhead(ctx, piecesOf(n, ""), func(int, []byte) error { return nil })
		v.Checked, v.Bytes = v.Checked+1, v.Bytes+n.size
		if errors.As(err, &damagedError{}) {
			v.Damaged++
		}
		if Counted(err) {
			err = nil
		}
	}
	if err == nil || errors.Is(err, errUnavailable) {
		err = s.inspect(ctx, func(*bolt.Tx) error { return nil })
	}
	v.DamagedFiles = s.db.discarded.Swap(0) + s.history.db.discarded.Swap(0)
	return v, err
}

// Purge removes the KV and prefix records of one tenant or, given nil, of
// everyone. It rewrites the files, so that no purged byte stays in a free page,
// and deletes the tenant's packs from the shared tier.
func (s *Store) Purge(ctx context.Context, tenant *string) error {
	if err := s.purgeDisk(ctx, tenant); err != nil || s.shared == nil {
		return err
	}
	return s.shared.purge(ctx, tenant)
}

func (s *Store) purgeDisk(ctx context.Context, tenant *string) error {
	s.beginUpkeep()
	defer s.doneWriting()
	if err := s.catchUp(ctx); err != nil {
		return err
	}
	if err := s.history.purge(tenant); err != nil {
		return err
	}
	if tenant == nil {
		return s.db.restart()
	}
	var roots []uint64
	err := s.db.view(func(_ *handle, tx *bolt.Tx) error {
		spaces, err := allSpaces(tx)
		for key, sp := range spaces {
			if sp.Tenant == *tenant {
				roots = append(roots, key)
			}
		}
		return err
	})
	if err != nil {
		return err
	}
	if err := s.deleteTrees(roots); err != nil {
		return err
	}
	return s.compact(ctx)
}

// Compact rewrites the KV file without its free pages. It needs room for a second copy meanwhile.
func (s *Store) Compact(ctx context.Context) error {
	s.beginUpkeep()
	defer s.doneWriting()
	if err := s.catchUp(ctx); err != nil {
		return err
	}
	return s.compact(ctx)
}

func (s *Store) compact(ctx context.Context) error {
	d, old := s.db, s.indexed
	path := d.path + compactSuffix
	defer os.Remove(path)
	fresh, err := d.open(path)
	if err != nil {
		return err
	}
	if err = d.view(func(h *handle, tx *bolt.Tx) error { return copyBuckets(ctx, h, tx, fresh) }); err == nil {
		err = d.swap(old, fresh, path)
	}
	if err != nil {
		fresh.close()
		return err
	}
	s.checked, s.indexed = fresh, fresh
	return nil
}

// copyBuckets stands in for bolt.Compact, which reads payloads through the map, page by page.
func copyBuckets(ctx context.Context, h *handle, from *bolt.Tx, to *handle) error {
	for _, name := range kvBuckets {
		source := from.Bucket(name)
		cursor := source.Cursor()
		k, v := cursor.First()
		for more := true; more; more = k != nil {
			err := to.transact(true, func(tx *bolt.Tx) error {
				target := tx.Bucket(name)
				target.FillPercent = 0.9 // keys arrive in order
				for held := 0; k != nil && held < maxBatchBytes; k, v = cursor.Next() {
					size, err := copyEntry(h, source, target, k, v)
					if err != nil {
						return err
					}
					held += size
				}
				return errors.Join(target.SetSequence(source.Sequence()), ctx.Err())
			})
			if err != nil {
				return err
			}
		}
	}
	return nil
}

func copyEntry(h *handle, source, target *bolt.Bucket, k, v []byte) (int, error) {
	if v != nil || source.Bucket(k) == nil {
		return len(k) + len(v), target.Put(k, v)
	}
	pieces := rootTree(source.Tx()).bucket(bucketPieces)
	_, size := pieces.placeOf(k)
	data := make([]byte, size)
	if err := h.readPiece(pieces, k, data); err != nil {
		return 0, errors.Join(errDamagedFile, err)
	}
	return len(data), putPiece(target, k, data)
}
