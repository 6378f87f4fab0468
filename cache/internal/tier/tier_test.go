package tier

import (
	"bytes"
	"encoding/json"
	"testing"
	"time"

	"rekindle/cache/internal/blocks"
	"rekindle/cache/internal/boltfile"
	"rekindle/cache/internal/history"
)

func TestCatalogKeepsTheNewestPacksThatFit(t *testing.T) {
	c, tokens := newCatalog(), make([]int32, 1<<20)
	var ids []packID
	for i := range 50 {
		ids = append(ids, newPackID("", time.Unix(int64(i), 0)))
		c.add(ids[i], packIndex{Nodes: []*blocks.Node{{Link: blocks.Link{Key: uint64(i)}, Tokens: tokens}}})
	}
	if _, newest := c.packs[ids[49]]; !newest || c.bytes > maxCatalogBytes || c.count() != len(c.packs) || c.wants(ids[0]) {
		t.Errorf("%d packs with %d blocks take %d bytes", len(c.packs), c.count(), c.bytes)
	}
}

func FuzzPackIndex(f *testing.F) {
	n := &blocks.Node{Kind: blocks.KindBlock, Size: 5, Sums: []uint64{1}, Tokens: []int32{1, 2}}
	index, err := json.Marshal(packIndex{Nodes: []*blocks.Node{n}, Records: []history.Stored{{Packed: make([]byte, 12)}}})
	if err != nil {
		f.Fatal(err)
	}
	record, err := boltfile.Unseal(n.Encode())
	if err != nil {
		f.Fatal(err)
	}
	f.Add(index)
	f.Add(record)
	f.Add([]byte(`{"nodes":[null]}`))
	f.Fuzz(func(t *testing.T, data []byte) {
		sealed := boltfile.Seal(bytes.Clone(data))
		index, _ := decodePackIndex(sealed)
		if n := new(blocks.Node); n.Decode(sealed) == nil {
			index.Nodes = append(index.Nodes, n)
		}
		for _, n := range index.Nodes {
			if int64(len(n.Sums)) != (n.Size+blocks.PieceBytes-1)/blocks.PieceBytes {
				t.Errorf("%d bytes have %d checksums", n.Size, len(n.Sums))
			}
		}
	})
}
