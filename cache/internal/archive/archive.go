// Package archive reads and writes the file of `cache export`. It knows no store.
//
// Invariants:
//
//  1. A file is written and read in one pass, so it can go through a pipe.
//  2. Every byte has a checksum, and a reader hands on none before it has verified it.
//  3. A reader takes memory only for bytes that have arrived, and within the limits below.
//  4. The format has no place for a tenant.
package archive

import (
	"encoding/binary"
	"encoding/json"

	"github.com/cespare/xxhash/v2"
	bolt "go.etcd.io/bbolt"

	"rekindle/cache/internal/blocks"
	"rekindle/cache/internal/boltfile"
	"rekindle/cache/internal/identity"
)

// Integers are big-endian, and "sealed" means followed by its xxhash.
//
//	Header    Sealed: the magic, u32 version, u64 bytes of the manifest, u64 bytes of the file. Every version begins so.
//	Manifest  Sealed: u32 length and that much JSON, which has the models, the spaces and the pins; then the nodes.
//	Payloads  Those of the nodes, end to end and in their order.
//
// A node is u8 kind, u32 space, i32 parent, u32 count of tokens, u64 bytes of payload, its tokens as i32, and an xxhash for
// each 2 MiB of its payload. Those are the store's own checksums, so a byte is hashed once on the way out and once on the way in.
//
// cache/testdata has a file of each version, and a test imports each one.
const (
	// Version is that of the files written now.
	Version = 1
	// HeaderBytes is how much of a file ReadHeader needs.
	HeaderBytes = 12 + 4 + 8 + 8 + sealBytes

	magic         = "rekindle-kv\n"
	sealBytes     = 8
	nodeHeadBytes = 1 + 4 + 4 + 4 + 8
)

// The limits of one file. They admit about 50 million tokens, and terabytes of KV.
const (
	maxManifestBytes = 256 << 20
	maxJSONBytes     = 8 << 20
	maxNodes         = 1 << 21
	maxBlockTokens   = 1 << 24
	maxFileBytes     = 1 << 50
	maxNodeTokens    = (bolt.MaxKeySize - 16) / 4 // a node's tokens are a key in the store
)

var be = binary.BigEndian

// Manifest is all of a file but its payloads.
type Manifest struct {
	Models []identity.Model `json:"models"`
	Spaces []Space          `json:"spaces"`
	Pins   []Pin            `json:"pins"`
	Nodes  []Node           `json:"-"` // parents first; of the chains' ends, the one that was saved last comes last
}

// Space is a namespace without its tenant.
type Space struct {
	Model       int    `json:"model"` // an index of Models, or None for KV that has only its fingerprint
	Fingerprint string `json:"fingerprint"`
	Salt        string `json:"salt,omitempty"` // with any variant
	Label       string `json:"label"`
	BlockTokens int    `json:"block_tokens"`
}

// Pin keeps the chains that end in these nodes.
type Pin struct {
	Name string `json:"name"`
	Ends []int  `json:"ends"`
}

// None stands for no model, or for no parent.
const None = -1

// Node is a block, a snapshot, or a step on the way to a snapshot.
type Node struct {
	Kind          blocks.Kind
	Space, Parent int // indexes of Spaces and Nodes
	Tokens        []int32
	Size          int64
	Sums          []uint64
}

// Encode returns what comes before the payloads, and the size of the whole file. It fails if a reader would refuse that.
func (m *Manifest) Encode() (head []byte, fileBytes int64, err error) {
	text, err := json.Marshal(m)
	if err != nil {
		return nil, 0, err
	}
	manifestBytes := 4 + len(text) + sealBytes
	for _, n := range m.Nodes {
		manifestBytes += nodeHeadBytes + 4*len(n.Tokens) + 8*len(n.Sums)
	}
	if manifestBytes > maxManifestBytes || len(text) > maxJSONBytes || len(m.Nodes) > maxNodes {
		return nil, 0, errTooLarge
	}
	head = append(be.AppendUint32(make([]byte, HeaderBytes, HeaderBytes+manifestBytes), uint32(len(text))), text...)
	for _, n := range m.Nodes {
		head = append(head, byte(n.Kind))
		head = be.AppendUint32(be.AppendUint32(be.AppendUint32(head, uint32(n.Space)), uint32(n.Parent)), uint32(len(n.Tokens)))
		head, _ = binary.Append(be.AppendUint64(head, uint64(n.Size)), be, n.Tokens) // a fixed-size type
		head, _ = binary.Append(head, be, n.Sums)                                    // the same
		fileBytes += n.Size
	}
	head = be.AppendUint64(head, xxhash.Sum64(head[HeaderBytes:]))
	fileBytes += int64(len(head))
	copy(head, boltfile.Seal(be.AppendUint64(be.AppendUint64(be.AppendUint32([]byte(magic), Version), uint64(manifestBytes)), uint64(fileBytes))))
	return head, fileBytes, nil
}
