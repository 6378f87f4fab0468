package slotfile

import (
	"fmt"
	"math"
)

// tensorType is one of ggml's types that KV can have. Its values come in blocks.
type tensorType struct {
	name          string
	values, bytes int64
	decode        func(into []float32, block []byte) // nil if it is not read here
}

var tensorTypes = map[uint32]tensorType{
	0:  {"f32", 1, 4, func(v []float32, b []byte) { v[0] = math.Float32frombits(le.Uint32(b)) }},
	1:  {"f16", 1, 2, func(v []float32, b []byte) { v[0] = half(b) }},
	2:  {"q4_0", 32, 18, func(v []float32, b []byte) { nibbles(v, b[2:], 0, half(b), -8*half(b)) }},
	3:  {"q4_1", 32, 20, func(v []float32, b []byte) { nibbles(v, b[4:], 0, half(b), half(b[2:])) }},
	6:  {"q5_0", 32, 22, func(v []float32, b []byte) { nibbles(v, b[6:], le.Uint32(b[2:]), half(b), -16*half(b)) }},
	7:  {"q5_1", 32, 24, func(v []float32, b []byte) { nibbles(v, b[8:], le.Uint32(b[4:]), half(b), half(b[2:])) }},
	8:  {"q8_0", 32, 34, scaledBytes},
	20: {"iq4_nl", 32, 18, nil},
	30: {"bf16", 1, 2, func(v []float32, b []byte) { v[0] = math.Float32frombits(uint32(le.Uint16(b)) << 16) }},
}

func typeOf(id uint32) tensorType {
	if t, known := tensorTypes[id]; known {
		return t
	}
	return tensorType{name: fmt.Sprint("type ", id), values: 1, bytes: 1}
}

// half reads a float16. Infinity and NaN both become NaN.
func half(b []byte) float32 {
	bits := le.Uint16(b)
	exponent, fraction := int(bits>>10&31), float64(bits&1023)
	if exponent == 31 {
		return float32(math.NaN())
	} else if exponent > 0 {
		fraction += 1024
	}
	return float32(math.Ldexp(fraction, max(exponent, 1)-25)) * (1 - 2*float32(bits>>15))
}

// nibbles reads 32 values from 16 bytes: first the low halves, then the high. fifth has another bit for each.
func nibbles(into []float32, b []byte, fifth uint32, scale, least float32) {
	for i := range into {
		into[i] = least + scale*float32(uint32(b[i%16]>>(i/16*4)&15)|fifth>>i&1<<4)
	}
}

func scaledBytes(into []float32, b []byte) {
	scale := half(b)
	for i := range into {
		into[i] = scale * float32(int8(b[2+i]))
	}
}

// appendValues decodes whole blocks.
func (t tensorType) appendValues(values []float32, raw []byte) ([]float32, error) {
	if t.decode == nil || int64(len(raw))%t.bytes != 0 {
		return nil, fmt.Errorf("rekindle cannot read KV of %s", t.name)
	}
	at := int64(len(values))
	values = append(values, make([]float32, int64(len(raw))/t.bytes*t.values)...)
	for ; len(raw) > 0; raw, at = raw[t.bytes:], at+t.values {
		t.decode(values[at:at+t.values], raw)
	}
	return values, nil
}

func (s section) tensorType() tensorType { return typeOf(le.Uint32(s.Head)) }

// values returns one section's, token after token in order of position.
func (t *table) values(index int) (values []float32, err error) {
	s, count := t.Sections[index], int64(t.count())
	raw, row := make([]byte, s.RowBytes*s.Planes*count), make([]byte, 0, s.RowBytes*s.Planes)
	if _, err := t.r.ReadAt(raw, t.starts[index]); err != nil {
		return nil, err
	}
	for _, at := range t.byPosition() {
		row = row[:0]
		for plane := range s.Planes {
			row = append(row, raw[(plane*count+int64(at))*s.RowBytes:][:s.RowBytes]...)
		}
		if values, err = s.tensorType().appendValues(values, row); err != nil {
			return nil, err
		}
	}
	return values, nil
}
