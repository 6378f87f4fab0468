// Package gguf reads from the heads of a model's files what tells it from other models, in any quantization.
//
// Invariant: its digests are stored and shared, so they never change.
package gguf

import (
	"bufio"
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"maps"
	"math"
	"slices"
	"strings"

	"github.com/cespare/xxhash/v2"

	"rekindle/backend/llamacpp/internal/digest"
)

// Facts are what the files of one model say.
type Facts struct {
	Tokenizer string // a digest of its tokens
	// Lineage is a digest of its architecture, its tensors' shapes, and its norms and biases, which no quantization touches.
	Lineage      string
	Quantization string // the type of most of its weights
	// LongFrom is the context beyond which it takes other rope factors; 0 if it has one set.
	LongFrom int64
}

const (
	magic               = 0x46554747
	kindString, kindRow = 8, 9
	maxName, maxDims    = 1 << 16, 4
)

// scalarBytes is by the kind of a value in the head.
var scalarBytes = [...]int64{1, 1, 2, 2, 4, 4, 4, 1, 10: 8, 8, 8}

var typeNames = map[uint64]string{
	0: "F32", 1: "F16", 2: "Q4_0", 3: "Q4_1", 6: "Q5_0", 7: "Q5_1", 8: "Q8_0",
	10: "Q2_K", 11: "Q3_K", 12: "Q4_K", 13: "Q5_K", 14: "Q6_K", 20: "IQ4_NL", 23: "IQ4_XS", 30: "BF16", 39: "MXFP4",
}

var errUnsound = errors.New("not a GGUF file of a known version")

type tensor struct {
	name         string
	dims         []uint64
	kind, offset uint64
}

// model gathers what its shards have.
type model struct {
	architecture, tokens string
	trainedContext       int64
	tensors              map[string]string // a text for each
	weights              map[uint64]uint64 // how many there are of each type
}

// Read takes the model's shards in order.
func Read(shards ...*io.SectionReader) (Facts, error) {
	m := model{tensors: map[string]string{}, weights: map[uint64]uint64{}}
	for _, shard := range shards {
		if err := m.read(shard); err != nil {
			return Facts{}, err
		}
	}
	if m.tokens == "" || len(m.tensors) == 0 {
		return Facts{}, errors.New("the file has no tokens or no tensors")
	}
	parts := []string{m.architecture}
	for _, name := range slices.Sorted(maps.Keys(m.tensors)) {
		parts = append(parts, name, m.tensors[name])
	}
	most := slices.MaxFunc(slices.Sorted(maps.Keys(m.weights)), func(a, b uint64) int { return cmp.Compare(m.weights[a], m.weights[b]) })
	facts := Facts{Tokenizer: m.tokens, Lineage: digest.Of(parts...), Quantization: cmp.Or(typeNames[most], fmt.Sprint("type ", most))}
	if slices.ContainsFunc(parts, func(name string) bool { return strings.HasSuffix(name, "rope_factors_long.weight") }) {
		facts.LongFrom = max(m.trainedContext, 1)
	}
	return facts, nil
}

func (m *model) read(file *io.SectionReader) error {
	h := &head{r: bufio.NewReaderSize(file, 1<<16), left: file.Size()}
	if h.number(4) != magic || h.number(4)&^1 != 2 {
		return errUnsound
	}
	tensorCount, alignment := h.number(8), int64(32)
	for left := h.number(8); left > 0 && h.err == nil; left-- {
		switch key, kind := h.name(), h.number(4); {
		case key == "general.architecture" && kind == kindString:
			m.architecture = h.name()
		case key == "general.alignment" && kind == 4:
			alignment = max(int64(h.number(4)), 1)
		case strings.HasSuffix(key, ".rope.scaling.original_context_length") && kind == 4:
			m.trainedContext = int64(h.number(4))
		case key == "tokenizer.ggml.tokens":
			sum := xxhash.New()
			h.value(kind, sum)
			m.tokens = fmt.Sprintf("%016x", sum.Sum64())
		default:
			h.value(kind, io.Discard)
		}
	}
	var tensors []tensor
	for ; tensorCount > 0 && h.err == nil; tensorCount-- {
		t := tensor{name: h.name(), dims: make([]uint64, h.atMost(h.number(4), maxDims))}
		for i := range t.dims {
			t.dims[i] = h.number(8)
		}
		t.kind, t.offset = h.number(4), h.number(8)
		tensors = append(tensors, t)
	}
	data := (file.Size() - h.left + alignment - 1) / alignment * alignment
	for _, t := range tensors {
		h.err = cmp.Or(h.err, m.add(t, file, data))
	}
	return h.err
}

func (m *model) add(t tensor, file *io.SectionReader, data int64) error {
	count, dims := uint64(1), slices.DeleteFunc(t.dims, func(n uint64) bool { return n == 1 }) // tools differ in writing those
	for _, n := range dims {
		count *= n
	}
	m.weights[t.kind] += count
	sum := xxhash.New()
	if len(dims) == 1 && t.kind == 0 {
		if max(count, t.offset) > uint64(file.Size()) {
			return errUnsound
		}
		if _, err := io.CopyN(sum, io.NewSectionReader(file, data+int64(t.offset), file.Size()), 4*int64(count)); err != nil {
			return err
		}
	}
	m.tensors[t.name] = fmt.Sprint(dims, sum.Sum64())
	return nil
}

// head reads a file from its start. After an error it returns zeros.
type head struct {
	r    *bufio.Reader
	left int64
	err  error
}

func (h *head) atMost(n, most uint64) int64 {
	if n > most {
		h.err = cmp.Or(h.err, errUnsound)
		return 0
	}
	return int64(n)
}

func (h *head) copy(to io.Writer, n int64) {
	for n > 0 && h.err == nil {
		var b []byte
		b, h.err = h.r.Peek(int(min(n, int64(h.r.Size()))))
		_, _ = to.Write(b) // these writers never fail
		_, _ = h.r.Discard(len(b))
		n, h.left = n-int64(len(b)), h.left-int64(len(b))
	}
}

func (h *head) number(size int) uint64 {
	var word [8]byte
	b, _ := h.r.Peek(size) // copy finds the error
	copy(word[:], b)
	if h.copy(io.Discard, int64(size)); h.err != nil {
		return 0
	}
	return binary.LittleEndian.Uint64(word[:])
}

func (h *head) name() string {
	var text strings.Builder
	h.copy(&text, h.atMost(h.number(8), maxName))
	return text.String()
}

// value passes a scalar, a string or a row of either to a writer. Each string ends in a byte that no text has.
func (h *head) value(kind uint64, to io.Writer) {
	count := int64(1)
	if kind == kindRow {
		kind, count = h.number(4), h.atMost(h.number(8), math.MaxInt32)
	}
	switch {
	case kind == kindString:
		for ; count > 0 && h.err == nil; count-- {
			h.copy(to, h.atMost(h.number(8), uint64(h.left)))
			_, _ = io.WriteString(to, "\xff")
		}
	case kind >= uint64(len(scalarBytes)) || kind == kindRow:
		h.err = cmp.Or(h.err, errUnsound)
	default:
		h.copy(to, count*scalarBytes[kind])
	}
}
