package wire

import (
	"iter"
	"slices"
	"strings"
	"unsafe"
)

// value is a scanned JSON value, followed by all that it holds in the order of the text. An absent one is nil.
type value []node

type node struct {
	key  string // if it is a member of an object
	raw  string
	text string // of a string, unescaped
	size int32  // nodes, itself included
}

func (v value) is(first byte) bool { return v != nil && v[0].raw[0] == first }

func (v value) isObject() bool { return v.is('{') }
func (v value) isArray() bool  { return v.is('[') }
func (v value) isString() bool { return v.is('"') }
func (v value) isTrue() bool   { return v.is('t') }
func (v value) isNull() bool   { return v == nil || v.is('n') }

func (v value) key() string { return v[0].key }

func (v value) raw() string {
	if v == nil {
		return ""
	}
	return v[0].raw
}

// offsetIn is where v starts within the scanned text of which it is a part.
func (v value) offsetIn(whole string) int {
	return int(uintptr(unsafe.Pointer(unsafe.StringData(v.raw()))) - uintptr(unsafe.Pointer(unsafe.StringData(whole))))
}

// text is empty for anything but a string.
func (v value) text() string {
	if v == nil {
		return ""
	}
	return v[0].text
}

// children are an array's elements or an object's members.
func (v value) children() iter.Seq[value] {
	return func(yield func(value) bool) {
		for i := 1; i < len(v) && yield(v[i:i+int(v[i].size)]); {
			i += int(v[i].size)
		}
	}
}

// get returns the last member of that name, as engines' parsers do.
func (v value) get(key string) (found value) {
	for member := range v.children() {
		if member.key() == key {
			found = member
		}
	}
	return found
}

// sorted appends an object's members in the order of their keys.
func (v value) sorted(into []value) []value {
	for member := range v.children() {
		into = append(into, member)
	}
	slices.SortStableFunc(into, func(a, b value) int { return strings.Compare(a.key(), b.key()) })
	return into
}
