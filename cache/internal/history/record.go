package history

import (
	"container/list"
	"encoding/binary"
	"time"
)

// PrefixHash names a prefix of a prompt, by its hash Key and its length in Bytes.
type PrefixHash struct {
	Key   uint64
	Bytes int
}

// Record says where and when one request's prompt was served. Once added it does not change.
type Record struct {
	Backend     string       `json:"backend"`
	Run         string       `json:"run"`
	Fingerprint string       `json:"fingerprint"`
	Tenant      string       `json:"tenant"`
	At          time.Time    `json:"at"`
	Note        []byte       `json:"note"` // the caller's own; hashes and counts, never text
	Hashes      []PrefixHash `json:"-"`    // the prompt's prefix hashes, shortest first
	Volatile    bool         `json:"-"`    // kept in memory only

	id      uint64
	element *list.Element
}

// cost is about what the record takes in memory.
func (r *Record) cost() int64 { return int64(16*len(r.Hashes) + 2*len(r.Note) + 512) }

// Stored is a record as the file and the shared tier hold it.
type Stored struct {
	Record
	Packed []byte `json:"cuts"` // the u64 key and u32 length of each hash
}

// Cost is about what the record takes in memory.
func (s *Stored) Cost() int64 { return s.cost() + int64(len(s.Packed)/12*16) }

// End is the key of the last hash, or 0.
func (s *Stored) End() uint64 {
	if len(s.Packed) < 12 {
		return 0
	}
	return binary.BigEndian.Uint64(s.Packed[len(s.Packed)-12:])
}

func (r *Record) pack() *Stored {
	s := &Stored{r.withoutHashes(), make([]byte, 0, 12*len(r.Hashes))}
	for _, h := range r.Hashes {
		s.Packed = binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint64(s.Packed, h.Key), uint32(h.Bytes))
	}
	return s
}

func unpack(s *Stored) *Record {
	r := s.withoutHashes()
	for b := s.Packed; len(b) >= 12; b = b[12:] {
		r.Hashes = append(r.Hashes, PrefixHash{binary.BigEndian.Uint64(b), int(binary.BigEndian.Uint32(b[8:]))})
	}
	return &r
}

func (r *Record) withoutHashes() Record {
	return Record{Backend: r.Backend, Run: r.Run, Fingerprint: r.Fingerprint, Tenant: r.Tenant, At: r.At, Note: r.Note, id: r.id}
}
