package miss

import (
	"cmp"
	"encoding/binary"
	"slices"
	"strings"

	"github.com/cespare/xxhash/v2"

	"rekindle/proxy/wire"
)

// outline is what is remembered of a prompt. Its parts are hashed one by one,
// not in a chain, so that they can be recognised after an earlier one has changed.
type outline struct {
	header
	cached uint32 // the engine's count
	trail  tokenTrail
	parts  []part
}

// header is of fixed size, so that a search reads no more of a note than this.
type header struct {
	salt, model, options uint32
	tokens               uint32 // the engine's count, or 0
	landmarks            [landmarkCount]uint32
	sample               sample // of what follows the last answer
}

// landmarkCount parts stand for a prompt in a search: the last two, the first message, the system prompt and the tools.
const landmarkCount = 5

type part struct {
	role      wire.Role
	reasoning bool // it holds some
	bytes     int
	exact     uint32
	// loose overlooks the known patterns: reasoning; numbers, paths and the billing header
	// in a system prompt, and all order in the tools. It is 0 if nothing else is left.
	loose uint32

	// Of the tools and a system prompt only.
	stable   uint32 // as exact would be with the stabilisers on
	billing  uint32 // of the billing header alone, or 0
	paths    uint32 // of the files' paths alone, or 0
	undated  uint32 // overlooks the words around a date or a time, in any language; 0 if it has none
	likeness likeness
}

func (p *part) instructs() bool { return p.role == wire.SystemRole || p.role == wire.ToolsRole }

// newOutline hashes a request's parts, but for the leading ones that are known.
func newOutline(r *wire.Request, known []part) *outline {
	o := &outline{parts: append(make([]part, 0, len(r.Parts)), known...)}
	o.salt, o.model = hash32(r.Salt), hash32(r.Model)
	o.options = hash32(strings.Join(strings.Fields(strings.Join(r.Options, "")), ""))
	var h partHasher
	for i := len(known); i < len(r.Parts); i++ {
		p := h.hash(r.Parts[i])
		p.bytes = r.Parts[i].End.Bytes - bytesBefore(r, i)
		o.parts = append(o.parts, p)
	}

	o.sample = sampleOf(r.Parts[o.lastTurn():], o.parts[o.lastTurn():])

	var system int
	for i := range o.parts {
		switch p := &o.parts[i]; {
		case p.role == wire.ToolsRole:
			o.landmarks[4] = p.loose
		case p.role == wire.SystemRole && p.bytes > system:
			o.landmarks[3], system = cmp.Or(p.undated, p.loose), p.bytes
		case !p.instructs() && p.loose != 0:
			o.landmarks[0], o.landmarks[1] = p.loose, o.landmarks[0]
			if o.landmarks[2] == 0 {
				o.landmarks[2] = p.loose
			}
		}
	}
	return o
}

// lastTurn is the first part after the last answer.
func (o *outline) lastTurn() int {
	for i, p := range slices.Backward(o.parts) {
		if isAnswer(p) {
			return i + 1
		}
	}
	return 0
}

func bytesBefore(r *wire.Request, part int) int {
	if part == 0 {
		return 0
	}
	return r.Parts[part-1].End.Bytes
}

func hash32(s string) uint32 { return uint32(xxhash.Sum64String(s)) }

// A note is a version byte, the header, the cached count, the trail and the parts. Version 1 had
// neither the count, the trail nor a part's paths, and version 2 no sample. Notes of a later version are passed over.
const (
	noteVersion   = 3
	headerBytes   = 1 + 4*(4+landmarkCount)
	partBytes     = 1 + 3*4
	likenessBytes = 2*4 + 3*likenessBuckets
	reasoningFlag = 0x80
	undatedFlag   = 0x40
	sampleBytes   = 3 * sampleSize
)

var le = binary.LittleEndian

func (o *outline) encode() []byte {
	b := append(make([]byte, 0, headerBytes+sampleBytes+8+2*len(o.trail)+partBytes*len(o.parts)+2*(likenessBytes+4)), noteVersion)
	for _, v := range append([]uint32{o.salt, o.model, o.options, o.tokens}, o.landmarks[:]...) {
		b = le.AppendUint32(b, v)
	}
	for _, s := range o.sample {
		b = append(le.AppendUint16(b, s.text), s.before)
	}
	b = le.AppendUint32(le.AppendUint32(b, o.cached), uint32(len(o.trail)))
	for _, hash := range o.trail {
		b = le.AppendUint16(b, hash)
	}
	for i := range o.parts {
		p := &o.parts[i]
		b = append(b, byte(p.role))
		if p.reasoning {
			b[len(b)-1] |= reasoningFlag
		}
		if p.undated != 0 {
			b[len(b)-1] |= undatedFlag
		}
		b = le.AppendUint32(le.AppendUint32(le.AppendUint32(b, uint32(p.bytes)), p.exact), p.loose)
		if p.instructs() {
			b = le.AppendUint32(le.AppendUint32(b, p.stable), p.billing)
			for _, bucket := range p.likeness {
				b = append(le.AppendUint16(b, bucket.sum), bucket.share)
			}
			b = le.AppendUint32(b, p.paths)
		}
		if p.undated != 0 {
			b = le.AppendUint32(b, p.undated)
		}
	}
	return b
}

func decodeHeader(note []byte) (h header, ok bool) {
	if len(note) < headerBytes || note[0] < 1 || note[0] > noteVersion || note[0] > 2 && len(note) < headerBytes+sampleBytes {
		return h, false
	}
	h.salt, h.model, h.options, h.tokens = le.Uint32(note[1:]), le.Uint32(note[5:]), le.Uint32(note[9:]), le.Uint32(note[13:])
	for i := range h.landmarks {
		h.landmarks[i] = le.Uint32(note[17+4*i:])
	}
	for i := 0; i < sampleSize && note[0] > 2; i++ {
		h.sample[i] = stretch{le.Uint16(note[headerBytes+3*i:]), note[headerBytes+3*i+2]}
	}
	return h, true
}

// decode returns nil for what is no note.
func decode(note []byte) *outline {
	h, ok := decodeHeader(note)
	if !ok {
		return nil
	}
	o, b, pathBytes := &outline{header: h}, note[headerBytes:], 0
	if note[0] > 2 {
		b = b[sampleBytes:]
	}
	if note[0] > 1 {
		if len(b) < 8 || uint64(len(b)-8) < 2*uint64(le.Uint32(b[4:])) {
			return nil
		}
		o.cached, o.trail, pathBytes = le.Uint32(b), make(tokenTrail, le.Uint32(b[4:])), 4
		for i := range o.trail {
			o.trail[i] = le.Uint16(b[8+2*i:])
		}
		b = b[8+2*len(o.trail):]
	}
	o.parts = make([]part, 0, len(b)/partBytes)
	for len(b) > 0 {
		if len(b) < partBytes {
			return nil
		}
		p := part{
			role: wire.Role(b[0] &^ (reasoningFlag | undatedFlag)), reasoning: b[0]&reasoningFlag != 0,
			bytes: int(le.Uint32(b[1:])), exact: le.Uint32(b[5:]), loose: le.Uint32(b[9:]),
		}
		dated := b[0]&undatedFlag != 0
		b = b[partBytes:]
		if p.instructs() {
			if len(b) < likenessBytes+pathBytes {
				return nil
			}
			p.stable, p.billing = le.Uint32(b), le.Uint32(b[4:])
			for i := range p.likeness {
				p.likeness[i] = bucket{le.Uint16(b[8+3*i:]), b[10+3*i]}
			}
			if pathBytes > 0 {
				p.paths = le.Uint32(b[likenessBytes:])
			}
			b = b[likenessBytes+pathBytes:]
		}
		if dated {
			if len(b) < 4 {
				return nil
			}
			p.undated, b = le.Uint32(b), b[4:]
		}
		o.parts = append(o.parts, p)
	}
	return o
}
