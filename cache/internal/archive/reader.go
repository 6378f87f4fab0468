package archive

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/cespare/xxhash/v2"
	"github.com/dustin/go-humanize"

	"rekindle/cache/internal/blocks"
	"rekindle/cache/internal/boltfile"
)

// Error says why a file cannot be read or made, and what to do.
type Error string

func (e Error) Error() string { return string(e) }

const errTooLarge = Error("one file holds at most 2 million blocks, and 256 MiB of token ids; export a pin or a conversation at a time")

func damaged(format string, args ...any) error {
	return Error(fmt.Sprintf("the file is damaged (%s); copy or export it again", fmt.Sprintf(format, args...)))
}

// Header is the start of a file.
type Header struct {
	FileBytes     int64
	manifestBytes int64
}

// ReadHeader takes the first HeaderBytes of a file, or all of a shorter one.
func ReadHeader(start []byte) (h Header, err error) {
	known := start[:min(len(start), len(magic))]
	switch {
	case len(start) == 0:
		return h, Error("the file is empty; if it came through a pipe, the export has failed")
	case string(known) != magic[:len(known)]:
		return h, Error(fmt.Sprintf("this is no file of `rekindle cache export`: it begins with %+q. Unpack it if it is compressed, and copy it as binary data", known))
	case len(start) < HeaderBytes:
		return h, Error("the file is cut off within its header; copy or export it again")
	}
	fields, err := boltfile.Unseal(start[:HeaderBytes])
	if err != nil {
		return h, damaged("its header fails its checksum")
	}
	fields = fields[len(magic):]
	version, manifest, file := be.Uint32(fields), be.Uint64(fields[4:]), be.Uint64(fields[12:])
	switch {
	case version > Version:
		return h, Error(fmt.Sprintf("the file is of format %d, and this rekindle reads up to %d; upgrade rekindle here", version, Version))
	case manifest > maxManifestBytes:
		return h, errTooLarge
	case version == 0 || file > maxFileBytes || file < HeaderBytes+manifest:
		return h, damaged("its header is not valid")
	}
	return Header{int64(file), int64(manifest)}, nil
}

// CheckLength fails unless the file has as many bytes as it should.
func (h Header) CheckLength(length int64) error {
	switch {
	case length < h.FileBytes:
		return Error(fmt.Sprintf("the file is cut off after %s of its %s bytes; copy or export it again", humanize.Comma(length), humanize.Comma(h.FileBytes)))
	case length > h.FileBytes:
		return Error(fmt.Sprintf("the file goes on after its %s bytes; import one export at a time", humanize.Comma(h.FileBytes)))
	}
	return nil
}

// Reader has read a file's manifest, and gives its payloads.
type Reader struct {
	Header
	Manifest
	source     io.Reader
	at         int64
	nextToRead int // an index of Nodes
	nextPiece  int
}

// NewReader reads as far as the first payload.
func NewReader(source io.Reader) (*Reader, error) {
	start, err := io.ReadAll(io.LimitReader(source, HeaderBytes))
	if err != nil {
		return nil, err
	}
	r := &Reader{source: source, at: HeaderBytes}
	if r.Header, err = ReadHeader(start); err != nil {
		return nil, err
	}
	var sealed bytes.Buffer // which grows only as bytes arrive
	n, err := io.CopyN(&sealed, source, r.manifestBytes)
	if err := r.advance(n, err); err != nil {
		return nil, err
	}
	manifest, err := boltfile.Unseal(sealed.Bytes())
	if err != nil {
		return nil, damaged("its list of contents fails its checksum")
	}
	if err := r.decode(manifest, r.FileBytes-r.at); err != nil {
		return nil, damaged("%v", err)
	}
	return r, nil
}

// advance counts a read, and names the end of the source for what it is.
func (r *Reader) advance(n int64, err error) error {
	if r.at += n; errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return r.CheckLength(r.at)
	}
	return err
}

// ReadPiece reads and verifies the next piece of the payloads. piece must have exactly its size.
func (r *Reader) ReadPiece(piece []byte) error {
	r.skipFinishedNodes()
	n, err := io.ReadFull(r.source, piece)
	if err := r.advance(int64(n), err); err != nil {
		return err
	}
	if xxhash.Sum64(piece) != r.Nodes[r.nextToRead].Sums[r.nextPiece] {
		return damaged("the KV at byte %s fails its checksum", humanize.Comma(r.at-int64(n)))
	}
	r.nextPiece++
	return nil
}

func (r *Reader) skipFinishedNodes() {
	for r.nextPiece == len(r.Nodes[r.nextToRead].Sums) {
		r.nextToRead, r.nextPiece = r.nextToRead+1, 0
	}
}

// Finish follows the last piece, and fails unless the source ends there.
func (r *Reader) Finish() error {
	n, err := io.CopyN(io.Discard, r.source, 1)
	if err := r.advance(n, err); err != nil {
		return err
	}
	return r.CheckLength(r.at)
}

// Left is how many bytes are still to be read.
func (r *Reader) Left() int64 { return r.FileBytes - r.at }

// VerifyRest reads the source to its end and writes that to a copy, which the caller may then give to ContinueFrom.
func (r *Reader) VerifyRest(copyTo io.Writer) error {
	ahead, buffer := *r, make([]byte, min(blocks.PieceBytes, r.Left()))
	for ahead.Left() > 0 {
		ahead.skipFinishedNodes()
		piece := buffer[:min(blocks.PieceBytes, ahead.Nodes[ahead.nextToRead].Size-int64(ahead.nextPiece)*blocks.PieceBytes)]
		if err := ahead.ReadPiece(piece); err != nil {
			return err
		}
		if _, err := copyTo.Write(piece); err != nil {
			return err
		}
	}
	return ahead.Finish()
}

// ContinueFrom takes the bytes that are left from another source.
func (r *Reader) ContinueFrom(source io.Reader) { r.source = source }

// decode reads a manifest that has passed its checksum. It trusts none of it, since a checksum is easily made.
func (m *Manifest) decode(b []byte, payloadBytes int64) error {
	if len(b) < 4 || int64(be.Uint32(b)) > int64(min(len(b)-4, maxJSONBytes)) {
		return errors.New("its description is too long")
	}
	text, b := b[4:4+be.Uint32(b)], b[4+be.Uint32(b):]
	// Each object takes far more memory than text.
	if bytes.Count(text, []byte("{")) > 1<<16 || json.Unmarshal(text, m) != nil {
		return errors.New("its description cannot be read")
	}
	for len(b) > 0 {
		n, rest, ok := decodeNode(b)
		if !ok || len(m.Nodes) == maxNodes || !m.admits(n) {
			return fmt.Errorf("its block %d is not valid", len(m.Nodes))
		}
		m.Nodes, b, payloadBytes = append(m.Nodes, n), rest, payloadBytes-n.Size
	}
	if len(m.Nodes) == 0 || payloadBytes != 0 {
		return errors.New("its blocks do not add up to its length")
	}
	return m.checkDescription()
}

func decodeNode(b []byte) (n Node, rest []byte, ok bool) {
	if len(b) < nodeHeadBytes {
		return n, nil, false
	}
	n = Node{Kind: blocks.Kind(b[0]), Space: int(int32(be.Uint32(b[1:]))), Parent: int(int32(be.Uint32(b[5:])))}
	tokens, size, b := uint64(be.Uint32(b[9:])), be.Uint64(b[13:]), b[nodeHeadBytes:]
	pieces := (size + blocks.PieceBytes - 1) / blocks.PieceBytes
	if size > maxFileBytes || 4*tokens+8*pieces > uint64(len(b)) {
		return n, nil, false
	}
	n.Size, n.Tokens, n.Sums = int64(size), make([]int32, tokens), make([]uint64, pieces)
	_, _ = binary.Decode(b, be, n.Tokens) // the length has been checked
	_, _ = binary.Decode(b[4*tokens:], be, n.Sums)
	return n, b[4*tokens+8*pieces:], true
}

// admits reports whether a store could hold n after the nodes so far.
func (m *Manifest) admits(n Node) bool {
	if n.Space < 0 || n.Space >= len(m.Spaces) || n.Parent < None || n.Parent >= len(m.Nodes) {
		return false
	}
	follows := func(kind blocks.Kind) bool {
		return n.Parent == None || m.Nodes[n.Parent].Space == n.Space && m.Nodes[n.Parent].Kind == kind
	}
	switch n.Kind {
	case blocks.KindBlock:
		return follows(blocks.KindBlock) && len(n.Tokens) > 0 && n.Size <= blocks.MaxBlockBytes && len(n.Tokens) <= maxNodeTokens
	case blocks.KindPath:
		return follows(blocks.KindPath) && len(n.Tokens) > 0 && n.Size == 0 && len(n.Tokens) <= maxNodeTokens
	case blocks.KindSnapshot:
		return follows(blocks.KindPath) && (len(n.Tokens) > 0 || n.Parent != None) && len(n.Tokens) <= maxNodeTokens
	}
	return false
}

func (m *Manifest) checkDescription() error {
	for _, model := range m.Models {
		if err := model.Check(); err != nil {
			return err
		}
	}
	for _, s := range m.Spaces {
		if s.Model < None || s.Model >= len(m.Models) || s.Fingerprint == "" || s.BlockTokens <= 0 || s.BlockTokens > maxBlockTokens {
			return errors.New("it describes a model in a way that is not valid")
		}
	}
	for _, p := range m.Pins {
		if len(p.Ends) == 0 || slices.Min(p.Ends) < 0 || slices.Max(p.Ends) >= len(m.Nodes) {
			return fmt.Errorf("its pin %.40q has no blocks", p.Name)
		}
	}
	return nil
}
