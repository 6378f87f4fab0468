package gguf

import (
	"bytes"
	"encoding/binary"
	"io"
	"testing"
)

// tiny is a model with two tokens, one norm and one matrix.
type tiny struct {
	token, normName string
	norm            float32
	kind            uint32
}

var plain = tiny{"b", "norm.weight", 1, 1}

func (m tiny) bytes() (b []byte) {
	for _, field := range []any{
		uint32(magic), uint32(3), uint64(2), uint64(4),
		"general.architecture", uint32(kindString), "llama",
		"tokenizer.ggml.tokens", uint32(kindRow), uint32(kindString), uint64(2), "a", m.token,
		"tokenizer.ggml.scores", uint32(kindRow), uint32(6), uint64(2), [2]float32{},
		"llama.rope.scaling.original_context_length", uint32(4), uint32(4096),
		m.normName, uint32(1), uint64(2), uint32(0), uint64(0),
		"matrix.weight", uint32(2), uint64(32), uint64(2), m.kind, uint64(32),
	} {
		if text, ok := field.(string); ok {
			b, field = binary.LittleEndian.AppendUint64(b, uint64(len(text))), []byte(text)
		}
		b, _ = binary.Append(b, binary.LittleEndian, field)
	}
	b, _ = binary.Append(append(b, make([]byte, -len(b)&31)...), binary.LittleEndian, [2]float32{1, m.norm})
	return b
}

func read(file []byte) (Facts, error) {
	return Read(io.NewSectionReader(bytes.NewReader(file), 0, int64(len(file))))
}

func TestAQuantizationKeepsItsLineageAndTrainingDoesNot(t *testing.T) {
	facts := func(m tiny) Facts {
		t.Helper()
		f, err := read(m.bytes())
		if err != nil {
			t.Fatal(err)
		}
		return f
	}
	first := facts(plain)
	if want := (Facts{"608891b6a4fd3588", "cfd2961ce61c0d940c75c423a56f2cac", "F16", 0}); first != want {
		t.Errorf("got %+v", first)
	}
	if got := facts(tiny{"b", "norm.weight", 1, 2}); got != (Facts{first.Tokenizer, first.Lineage, "Q4_0", 0}) {
		t.Errorf("quantized: %+v", got)
	}
	if got := facts(tiny{"b", "norm.weight", 1.001, 1}); got.Lineage == first.Lineage || got.Tokenizer != first.Tokenizer {
		t.Errorf("trained on: %+v", got)
	}
	if got := facts(tiny{"c", "rope_factors_long.weight", 1, 1}); got.Tokenizer == first.Tokenizer || got.LongFrom != 4096 {
		t.Errorf("with another token and long rope: %+v", got)
	}
}

func TestAFileThatIsCutIsRefused(t *testing.T) {
	file := plain.bytes()
	for size := range len(file) {
		if facts, err := read(file[:size]); err == nil {
			t.Errorf("%d of %d bytes gave %+v", size, len(file), facts)
		}
	}
}

func FuzzRead(f *testing.F) {
	f.Add(plain.bytes())
	f.Fuzz(func(t *testing.T, file []byte) {
		if facts, err := read(file); err == nil && (facts.Tokenizer == "" || facts.Lineage == "") {
			t.Errorf("got %+v", facts)
		}
	})
}
