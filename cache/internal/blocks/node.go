package blocks

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"slices"
	"time"

	"github.com/cespare/xxhash/v2"

	"rekindle/cache/internal/boltfile"
)

var (
	bucketNodes  = []byte("nodes")  // chain key → Node
	bucketEdges  = []byte("edges")  // edgeKey → chain key
	bucketPieces = []byte("pieces") // payload id, piece number → a blob
	bucketStaged = []byte("staged") // payload ids whose node is not committed yet
	bucketUsed   = []byte("used")   // chain key → when a chain that ends there was last used
	bucketSpaces = []byte("spaces") // namespace key → space
	buckets      = [][]byte{bucketNodes, bucketEdges, bucketPieces, bucketStaged, bucketUsed, bucketSpaces}
)

const (
	// PieceBytes is the size of the pieces that a payload is stored and checksummed in.
	PieceBytes = boltfile.MaxBlobBytes
	// MaxBlockBytes bounds one block's payload, which is held in memory whole.
	MaxBlockBytes = 512 << 20

	nodeHeadBytes = 32 + 1 + 6*8
)

// Kind says what a node's payload is.
type Kind byte

// The kinds.
const (
	KindBlock    Kind = 'b' // the KV of its own tokens
	KindPath     Kind = 'p' // tokens only, on the way to a snapshot
	KindSnapshot Kind = 's' // the whole state after its last token
)

// Node is the record of one link in a chain.
type Node struct {
	Link
	Kind          Kind
	Parent, Space uint64
	Payload       uint64 // the id of its pieces or, in a pack, their offset
	Size          int64
	Created       int64    // Unix nanoseconds
	Sums          []uint64 // an xxhash for each piece
	Tokens        []int32
}

func piecesIn(size int64) int { return int((size + PieceBytes - 1) / PieceBytes) }

func pieceKey(payload uint64, piece int) []byte {
	return binary.BigEndian.AppendUint32(boltfile.Key(payload), uint32(piece))
}

// Cost is what the node takes in the file, with its records and the unused ends of its pages.
func (n *Node) Cost() int64 { return n.Size + int64(piecesIn(n.Size))*boltfile.PageBytes + 1024 }

// AddSums checksums the next part of the payload. Only the last part may end within a piece.
func (n *Node) AddSums(data []byte) {
	for piece := range slices.Chunk(data, PieceBytes) {
		n.Sums = append(n.Sums, xxhash.Sum64(piece))
	}
}

// Follows confirms a node: its own tokens, after parent, must give its proof.
func (n *Node) Follows(parent Link, k Kind) bool {
	return n.Kind == k && parent.Child(k, n.Tokens) == n.Link
}

func (n *Node) edge() []byte { return edgeKey(n.Parent, n.Kind, n.Tokens) }

// checkEdge fails unless the node can be found from its parent.
func (n *Node) checkEdge(edges getter) error {
	if !bytes.Equal(edges.Get(n.edge()), boltfile.Key(n.Key)) {
		return errNotFound
	}
	return nil
}

// Encode returns the sealed record.
func (n *Node) Encode() []byte {
	b := append(append(make([]byte, 0, nodeHeadBytes+8*len(n.Sums)+4*len(n.Tokens)+8), n.Proof[:]...), byte(n.Kind))
	for _, v := range append([]uint64{n.Key, n.Parent, n.Space, n.Payload, uint64(n.Size), uint64(n.Created)}, n.Sums...) {
		b = binary.BigEndian.AppendUint64(b, v)
	}
	return boltfile.Seal(appendTokens(b, n.Tokens))
}

// decodeHead reads all but the checksums and the tokens, and returns the bytes of those.
func (n *Node) decodeHead(sealed []byte) (rest []byte, err error) {
	b, err := boltfile.Unseal(sealed)
	if err != nil {
		return nil, err
	}
	if len(b) < nodeHeadBytes {
		return nil, fmt.Errorf("%w: a record is too short", boltfile.ErrDamaged)
	}
	copy(n.Proof[:], b)
	n.Kind, b = Kind(b[32]), b[33:]
	next := func() uint64 {
		v := binary.BigEndian.Uint64(b)
		b = b[8:]
		return v
	}
	n.Key, n.Parent, n.Space, n.Payload, n.Size, n.Created = next(), next(), next(), next(), int64(next()), int64(next())
	if n.Size < 0 || n.Size > int64(len(b)/8)*PieceBytes {
		return nil, fmt.Errorf("%w: a record lacks checksums", boltfile.ErrDamaged)
	}
	return b, nil
}

// Decode is the inverse of Encode.
func (n *Node) Decode(sealed []byte) error {
	b, err := n.decodeHead(sealed)
	if err != nil {
		return err
	}
	n.Sums = make([]uint64, piecesIn(n.Size))
	for i := range n.Sums {
		n.Sums[i], b = binary.BigEndian.Uint64(b), b[8:]
	}
	n.Tokens = decodeTokens(b)
	return nil
}

func decodeTokens(b []byte) []int32 {
	tokens := make([]int32, len(b)/4)
	for i := range tokens {
		tokens[i] = int32(binary.BigEndian.Uint32(b[4*i:]))
	}
	return tokens
}

// MarshalJSON gives the sealed record as a string, for the indexes of the shared tier.
func (n *Node) MarshalJSON() ([]byte, error) { return json.Marshal(n.Encode()) }

// UnmarshalJSON is the inverse of MarshalJSON.
func (n *Node) UnmarshalJSON(quoted []byte) error {
	var sealed []byte
	if err := json.Unmarshal(quoted, &sealed); err != nil {
		return err
	}
	return n.Decode(sealed)
}

var (
	errMisplaced = fmt.Errorf("%w: a record stands under another's key", boltfile.ErrDamaged)
	errNotFound  = fmt.Errorf("%w: a record cannot be found", boltfile.ErrDamaged)
)

func decodeNode(key, sealed []byte) (*Node, error) {
	n := &Node{}
	if err := n.Decode(sealed); err != nil {
		return nil, err
	}
	if n.Key != binary.BigEndian.Uint64(key) {
		return nil, errMisplaced
	}
	return n, nil
}

// getter is a bucket: a boltfile.Tree, or a bolt.Bucket of a file that has been checked.
type getter interface{ Get(key []byte) []byte }

// getNode returns nil if there is none.
func getNode(nodes getter, key uint64) (*Node, error) {
	k := boltfile.Key(key)
	if v := nodes.Get(k); v != nil {
		return decodeNode(k, v)
	}
	return nil, nil
}

// EachNode visits every node of a file whose pages have been checked.
func EachNode(tx boltfile.Tx, visit func(*Node) error) error {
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

func (sp space) namespace() Namespace { return Namespace{sp.Fingerprint, sp.Tenant, sp.Salt, sp.Label} }

// getSpace returns the zero space if there is none.
func getSpace(spaces getter, key uint64) (sp space, err error) {
	if v := spaces.Get(boltfile.Key(key)); v != nil {
		err = boltfile.UnsealJSON(v, &sp)
	}
	return sp, err
}

func allSpaces(tx boltfile.Tx) (map[uint64]space, error) {
	spaces := map[uint64]space{}
	return spaces, tx.Tree(bucketSpaces).Under(nil, func(k, v []byte) error {
		var sp space
		err := boltfile.UnsealJSON(v, &sp)
		spaces[binary.BigEndian.Uint64(k)] = sp
		return err
	})
}
