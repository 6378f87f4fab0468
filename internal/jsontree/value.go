package jsontree

import (
	"iter"
	"slices"
	"strconv"
	"strings"
	"unsafe"
)

// Value is a scanned JSON value, followed by all that it holds in the order of the text. An absent one is nil.
type Value []node

type node struct {
	key  string // if it is a member of an object
	raw  string
	text string // of a string, unescaped
	size int32  // nodes, itself included
}

func (v Value) is(first byte) bool { return v != nil && v[0].raw[0] == first }

// The kinds of value. An absent one counts as null.

func (v Value) IsObject() bool { return v.is('{') }
func (v Value) IsArray() bool  { return v.is('[') }
func (v Value) IsString() bool { return v.is('"') }
func (v Value) IsTrue() bool   { return v.is('t') }
func (v Value) IsFalse() bool  { return v.is('f') }
func (v Value) IsNull() bool   { return v == nil || v.is('n') }

// Key is the name of an object's member.
func (v Value) Key() string { return v[0].key }

// Raw is the value as it was written.
func (v Value) Raw() string {
	if v == nil {
		return ""
	}
	return v[0].raw
}

// OffsetIn is where v starts within the scanned text of which it is a part.
func (v Value) OffsetIn(whole string) int {
	return int(uintptr(unsafe.Pointer(unsafe.StringData(v.Raw()))) - uintptr(unsafe.Pointer(unsafe.StringData(whole))))
}

// Text is empty for anything but a string.
func (v Value) Text() string {
	if v == nil {
		return ""
	}
	return v[0].text
}

// Children are an array's elements or an object's members.
func (v Value) Children() iter.Seq[Value] {
	return func(yield func(Value) bool) {
		for i := 1; i < len(v) && yield(v[i:i+int(v[i].size)]); {
			i += int(v[i].size)
		}
	}
}

// Get returns the last member of that name, as engines' parsers do.
func (v Value) Get(key string) (found Value) {
	for member := range v.Children() {
		if member.Key() == key {
			found = member
		}
	}
	return found
}

// Sorted appends an object's members in the order of their keys.
func (v Value) Sorted(into []Value) []Value {
	for member := range v.Children() {
		into = append(into, member)
	}
	slices.SortStableFunc(into, func(a, b Value) int { return strings.Compare(a.Key(), b.Key()) })
	return into
}

// PathTo names a value within v as an API's errors do, such as "messages[0].content".
func (v Value) PathTo(inner Value) (path string) {
	for at := inner.OffsetIn(v.Raw()); at > 0 && len(v) > 1; at = inner.OffsetIn(v.Raw()) {
		outer, index := v, 0
		for v = range outer.Children() {
			if at < v.OffsetIn(outer.Raw())+len(v.Raw()) {
				break
			}
			index++
		}
		if outer.IsArray() {
			path += "[" + strconv.Itoa(index) + "]"
		} else {
			path += "." + v.Key()
		}
	}
	return strings.TrimPrefix(path, ".")
}
