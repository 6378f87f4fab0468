// Package damagetest spoils a store's files in the ways that disks do, for tests.
package damagetest

import (
	"encoding/binary"
	"math/rand/v2"
	"os"
	"slices"
	"testing"
)

const (
	pageBytes = 4096
	// pageCountAt is where each of bbolt's two meta pages says how many pages are in use.
	pageCountAt = 56
)

// Damage is one way to spoil a file.
type Damage struct {
	Name  string
	spoil func(random *rand.Rand, file []byte, headed []int) []byte
}

// BitInAPage flips one bit in a page that has a header, mostly near its start: headers and element tables are what bbolt trusts most.
var BitInAPage = Damage{"bit in one of bbolt's pages", func(random *rand.Rand, file []byte, headed []int) []byte {
	file[headed[random.IntN(len(headed))]+random.IntN(pageBytes>>random.IntN(8))] ^= 1 << random.IntN(8)
	return file
}}

// Damages are all of them.
var Damages = []Damage{
	{"bit anywhere", func(random *rand.Rand, file []byte, _ []int) []byte {
		file[random.IntN(len(file))] ^= 1 << random.IntN(8)
		return file
	}},
	{"bits in bbolt's pages", func(random *rand.Rand, file []byte, headed []int) []byte {
		for range 1 + random.IntN(3) {
			BitInAPage.spoil(random, file, headed)
		}
		return file
	}},
	{"zeroed page", func(random *rand.Rand, file []byte, _ []int) []byte {
		clear(file[random.IntN(len(file)/pageBytes)*pageBytes:][:pageBytes])
		return file
	}},
	{"misplaced page", func(random *rand.Rand, file []byte, headed []int) []byte {
		copy(file[headed[random.IntN(len(headed))]:][8:pageBytes], file[headed[random.IntN(len(headed))]:][8:])
		return file
	}},
	{"truncation", func(random *rand.Rand, file []byte, _ []int) []byte { return file[:random.IntN(len(file))] }},
}

// File is a sound bbolt file, up to its last page in use.
type File struct {
	bytes  []byte
	headed []int // the offsets of the pages that begin with a header
}

// Read copies a file that nothing is writing.
func Read(t testing.TB, path string) File {
	t.Helper()
	b, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	word := func(at int) int { return int(binary.NativeEndian.Uint64(b[at:])) }
	f := File{bytes: b[:max(word(pageCountAt), word(pageBytes+pageCountAt))*pageBytes]}
	for at := 0; at < len(f.bytes); at += pageBytes {
		if word(at) == at/pageBytes {
			f.headed = append(f.headed, at)
		}
	}
	return f
}

// With returns a spoilt copy.
func (f File) With(d Damage, random *rand.Rand) File {
	return File{bytes: d.spoil(random, slices.Clone(f.bytes), f.headed)}
}

// Write changes a file in place, as a failing disk does under a running store.
func (f File) Write(t testing.TB, path string) {
	t.Helper()
	to, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		t.Fatal(err)
	}
	defer to.Close()
	if _, err = to.Write(f.bytes); err == nil {
		err = to.Truncate(int64(len(f.bytes)))
	}
	if err != nil {
		t.Fatal(err)
	}
}
