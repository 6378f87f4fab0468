package cache

import (
	"encoding/binary"
	"encoding/json"
	"fmt"
	"time"

	"github.com/cespare/xxhash/v2"
	bolt "go.etcd.io/bbolt"
)

var (
	bucketNodes  = []byte("nodes")  // chain key → node
	bucketEdges  = []byte("edges")  // edgeKey → chain key
	bucketPieces = []byte("pieces") // payload id, piece number → a nested bucket with one value
	bucketStaged = []byte("staged") // payload ids whose node is not committed yet
	bucketUsed   = []byte("used")   // chain key → when a chain that ends there was last used
	bucketSpaces = []byte("spaces") // namespace key → space
	kvBuckets    = [][]byte{bucketNodes, bucketEdges, bucketPieces, bucketStaged, bucketUsed, bucketSpaces}
)

// pieceBytes bounds one bbolt value. Each needs a run of free pages, and shorter runs are easier to find.
const pieceBytes = 2 << 20

type kind byte

const (
	kindBlock    kind = 'b' // the KV of its own tokens
	kindPath     kind = 'p' // tokens only, on the way to a snapshot
	kindSnapshot kind = 's' // the whole state after its last token
)

// node is the record of one link in a chain.
type node struct {
	link
	kind          kind
	parent, space uint64
	payload       uint64 // the id of its pieces
	size          int64
	created       int64
	sums          []uint64 // an xxhash for each piece
	tokens        []int32
}

const nodeHeadBytes = 32 + 1 + 6*8

func piecesIn(size int64) int { return int((size + pieceBytes - 1) / pieceBytes) }

// cost is what the node takes in the file, with its records and the unused ends of its pages.
func (n *node) cost() int64 { return n.size + int64(piecesIn(n.size))*pageBytes + 1024 }

func (n *node) edge() []byte { return edgeKey(n.parent, n.kind, n.tokens) }

func (n *node) encode() []byte {
	b := append(append(make([]byte, 0, nodeHeadBytes+8*len(n.sums)+4*len(n.tokens)+8), n.proof[:]...), byte(n.kind))
	for _, v := range append([]uint64{n.key, n.parent, n.space, n.payload, uint64(n.size), uint64(n.created)}, n.sums...) {
		b = binary.BigEndian.AppendUint64(b, v)
	}
	return seal(appendTokens(b, n.tokens))
}

func (n *node) decode(sealed []byte) error {
	b, err := unseal(sealed)
	if err != nil {
		return err
	}
	if len(b) < nodeHeadBytes {
		return fmt.Errorf("%w: a record is too short", errDamagedFile)
	}
	copy(n.proof[:], b)
	n.kind, b = kind(b[32]), b[33:]
	next := func() uint64 {
		v := binary.BigEndian.Uint64(b)
		b = b[8:]
		return v
	}
	n.key, n.parent, n.space, n.payload, n.size, n.created = next(), next(), next(), next(), int64(next()), int64(next())
	if n.size < 0 || n.size > int64(len(b)/8)*pieceBytes {
		return fmt.Errorf("%w: a record lacks checksums", errDamagedFile)
	}
	n.sums = make([]uint64, piecesIn(n.size))
	for i := range n.sums {
		n.sums[i] = next()
	}
	n.tokens = make([]int32, len(b)/4)
	for i := range n.tokens {
		n.tokens[i] = int32(binary.BigEndian.Uint32(b[4*i:]))
	}
	return nil
}

// follows confirms a node: its own tokens, after parent, must give its proof (invariant 1).
func (n *node) follows(parent link, k kind) bool {
	return n.kind == k && parent.child(k, n.tokens) == n.link
}

func decodeNode(key, sealed []byte) (*node, error) {
	n := &node{}
	if err := n.decode(sealed); err != nil {
		return nil, err
	}
	if n.key != binary.BigEndian.Uint64(key) {
		return nil, fmt.Errorf("%w: a record stands under another's key", errDamagedFile)
	}
	return n, nil
}

// getter is a bucket: a tree, or a bolt.Bucket of a file that has been checked.
type getter interface{ Get(key []byte) []byte }

// getNode returns nil if there is none.
func getNode(nodes getter, key uint64) (*node, error) {
	k := key64(key)
	if v := nodes.Get(k); v != nil {
		return decodeNode(k, v)
	}
	return nil, nil
}

func eachNode(tx *bolt.Tx, visit func(*node) error) error {
	return tx.Bucket(bucketNodes).ForEach(func(k, v []byte) error {
		n, err := decodeNode(k, v)
		if err != nil {
			return err
		}
		return visit(n)
	})
}

// space is the record of one namespace.
type space struct {
	Fingerprint string    `json:"fingerprint"`
	Tenant      string    `json:"tenant"`
	Salt        string    `json:"salt"`
	Label       string    `json:"label"`
	BlockTokens int       `json:"block_tokens"`
	Used        time.Time `json:"used"`
	Heads       []uint64  `json:"heads"` // the ends of the latest chains, newest first
}

func (sp space) namespace() Namespace {
	return Namespace{Fingerprint: sp.Fingerprint, Tenant: sp.Tenant, Salt: sp.Salt, Label: sp.Label}
}

// getSpace returns the zero space if there is none.
func getSpace(spaces getter, key uint64) (sp space, err error) {
	if v := spaces.Get(key64(key)); v != nil {
		err = unsealJSON(v, &sp)
	}
	return sp, err
}

func allSpaces(tx *bolt.Tx) (map[uint64]space, error) {
	spaces := map[uint64]space{}
	return spaces, rootTree(tx).bucket(bucketSpaces).under(nil, func(k, v []byte) error {
		var sp space
		err := unsealJSON(v, &sp)
		spaces[binary.BigEndian.Uint64(k)] = sp
		return err
	})
}

func key64(v uint64) []byte { return binary.BigEndian.AppendUint64(nil, v) }

func pieceKey(payload uint64, piece int) []byte {
	return binary.BigEndian.AppendUint32(key64(payload), uint32(piece))
}

// seal appends a checksum: bbolt has none for data pages.
func seal(b []byte) []byte { return binary.BigEndian.AppendUint64(b, xxhash.Sum64(b)) }

func unseal(b []byte) ([]byte, error) {
	end := len(b) - 8
	if end < 0 || xxhash.Sum64(b[:end]) != binary.BigEndian.Uint64(b[end:]) {
		return nil, fmt.Errorf("%w: a record fails its checksum", errDamagedFile)
	}
	return b[:end], nil
}

func putJSON(bucket *bolt.Bucket, key []byte, v any) error {
	b, err := json.Marshal(v)
	if err != nil {
		return err
	}
	return bucket.Put(key, seal(b))
}

func unsealJSON(sealed []byte, v any) error {
	b, err := unseal(sealed)
	if err != nil {
		return err
	}
	return json.Unmarshal(b, v)
}
