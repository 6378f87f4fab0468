package trace

import (
	"encoding/binary"
	"fmt"
	"math"
	"strconv"
	"strings"
	"time"

	"github.com/cespare/xxhash/v2"
	"github.com/tidwall/gjson"
)

const (
	maxTokens = 1 << 24
	maxBlocks = 1 << 20
)

// fields reads the members of one JSON object, whatever their letter case. It keeps the first fault.
type fields struct {
	values map[string]gjson.Result
	err    error
}

func fieldsOf(object gjson.Result) *fields {
	f := &fields{values: map[string]gjson.Result{}}
	if !object.IsObject() {
		f.fail("%.40s is not a JSON object", object.Raw)
		return f
	}
	for key, value := range object.ForEach {
		name := strings.ToLower(strings.TrimSpace(key.Str))
		if earlier, twice := f.values[name]; twice && earlier.Raw != value.Raw {
			f.fail("%.40q is given twice, with different values; keep one", name)
		}
		f.values[name] = value
	}
	return f
}

func (f *fields) fail(format string, args ...any) {
	if f.err == nil {
		f.err = fmt.Errorf(format, args...)
	}
}

// has reports whether the field holds a value, rather than nothing or a word for nothing.
func (f *fields) has(name string) bool {
	v := f.values[name]
	if v.Type == gjson.String {
		switch strings.ToLower(strings.TrimSpace(v.Str)) {
		case "", "n/a", "na", "null", "none", "-":
			return false
		}
	}
	return v.Type != gjson.Null
}

func (f *fields) number(name string, most float64) float64 {
	if !f.has(name) {
		f.fail("%q is missing", name)
		return 0
	}
	v := f.values[name]
	n, err := strconv.ParseFloat(strings.TrimSpace(v.String()), 64)
	if err != nil || math.IsNaN(n) || n < 0 || n > most {
		f.fail("%q is %.40s; it must be a plain number from 0 to %.0f", name, v.Raw, most)
		return 0
	}
	return n
}

func (f *fields) tokens(name string) int {
	n := f.number(name, maxTokens)
	if n != math.Trunc(n) {
		f.fail("%q is %v; it must be a whole number of tokens", name, n)
	}
	return int(n)
}

func (f *fields) tokensOr(name string, fallback int) int {
	if !f.has(name) {
		return fallback
	}
	return f.tokens(name)
}

// time reads a count of units, from any origin, or a date in RFC 3339 form.
func (f *fields) time(name string, unit time.Duration) time.Duration {
	const latest = math.MaxInt64 / 4 // the year 2043 in Unix time, and room to add offsets
	if date, err := time.Parse(time.RFC3339, f.values[name].Str); err == nil && date.Unix() >= 0 && date.Unix() < latest/int64(time.Second) {
		return time.Duration(date.UnixNano())
	}
	whole, part := math.Modf(f.number(name, float64(latest/unit)))
	return time.Duration(whole)*unit + time.Duration(math.Round(part*float64(unit)))
}

// blocks reads hash_ids as a chain from seed, so that a name stands for a whole prefix.
func (f *fields) blocks(seed uint64) []uint64 {
	ids := f.values["hash_ids"]
	if !ids.IsArray() {
		f.fail(`"hash_ids" must be a list of block ids`)
		return nil
	}
	blocks := make([]uint64, 0, min(maxBlocks, strings.Count(ids.Raw, ",")+1))
	for _, id := range ids.ForEach {
		text := idText(id)
		if text == "" {
			f.fail(`"hash_ids" holds %.40s, which is no block id`, id.Raw)
			return nil
		}
		if len(blocks) == maxBlocks {
			f.fail(`"hash_ids" is over the limit of %d ids`, maxBlocks)
			return nil
		}
		seed = link(seed, xxhash.Sum64String(text))
		blocks = append(blocks, seed)
	}
	return blocks
}

// idText keeps a number as text, because 64-bit ids do not fit a float.
func idText(id gjson.Result) string {
	if id.Type == gjson.Number {
		return strings.TrimSuffix(id.Raw, ".0")
	}
	return id.Str
}

func link(parent, child uint64) uint64 {
	var pair [16]byte
	binary.LittleEndian.PutUint64(pair[:], parent)
	binary.LittleEndian.PutUint64(pair[8:], child)
	return xxhash.Sum64(pair[:])
}
