package boltfile

import (
	"bytes"
	"sort"
	"unsafe"
)

// Tree reads one bbolt bucket in place, as a bolt.Bucket does, but within
// bounds: where damage would lead bbolt round a cycle until the stack is gone,
// it panics, which guard reports. So lookups need not wait for checkPages, and
// a store of any size opens at once. It is valid as long as its transaction.
type Tree struct {
	file     []byte
	pageSize uint64
	top      treePage
}

// treePage runs from the start of a page to the end of the file, or of an inline bucket.
type treePage []byte

// Tree returns a top-level bucket as it was last committed.
func (tx Tx) Tree(name []byte) Tree { return tx.root().bucket(name) }

// root holds the file's buckets.
func (tx Tx) root() Tree {
	info := tx.DB().Info()
	t := Tree{file: unsafe.Slice((*byte)(unsafe.Add(nil, info.Data)), tx.Size()), pageSize: uint64(info.PageSize)}
	t.top = t.page(uint64(tx.Cursor().Bucket().Root()))
	return t
}

func (t Tree) page(id uint64) treePage {
	p := t.file[id*t.pageSize:]
	require(native.Uint64(p) == id, "a page has the wrong id")
	return p
}

func (p treePage) count() int { return int(native.Uint16(p[10:])) }

func (p treePage) isLeaf() bool {
	flags := native.Uint16(p[8:])
	require(flags == leafPage || flags == branchPage, "a page is neither branch nor leaf")
	return flags == leafPage
}

func (p treePage) element(i int) []byte { return p[pageHeaderBytes+i*pageElementBytes:] }

func (p treePage) branch(i int) (key []byte, child uint64) {
	e := p.element(i)
	return e[native.Uint32(e):][:native.Uint32(e[4:])], native.Uint64(e[8:])
}

func (p treePage) entry(i int) (key, value []byte) {
	e := p.element(i)
	data, keyBytes, valueBytes := e[native.Uint32(e[4:]):], native.Uint32(e[8:]), native.Uint32(e[12:])
	return data[:keyBytes], data[keyBytes:][:valueBytes:valueBytes]
}

// From returns the first entry whose key is not less than key, or nil.
func (t Tree) From(key []byte) (k, v []byte) { return t.nearest(t.top, key, +1, new(int)) }

// Before returns the last entry whose key is less than key, or nil.
func (t Tree) Before(key []byte) (k, v []byte) { return t.nearest(t.top, key, -1, new(int)) }

func (t Tree) nearest(p treePage, key []byte, direction int, visited *int) (k, v []byte) {
	*visited++
	require(*visited < 2*maxTreeDepth, "the tree is too deep")
	if p.isLeaf() {
		i := min(direction, 0) + sort.Search(p.count(), func(i int) bool {
			k, _ := p.entry(i)
			return bytes.Compare(k, key) >= 0
		})
		if i < 0 || i == p.count() {
			return nil, nil
		}
		k, v = p.entry(i)
		require((bytes.Compare(k, key) >= 0) == (direction > 0), "keys are out of order")
		return k, v
	}
	beyond := sort.Search(p.count(), func(i int) bool {
		k, _ := p.branch(i)
		return bytes.Compare(k, key) > 0
	})
	for i := max(beyond-1, 0); k == nil && i >= 0 && i < p.count(); i += direction {
		_, child := p.branch(i)
		k, v = t.nearest(t.page(child), key, direction, visited)
	}
	return k, v
}

// Get returns nil if there is no such key.
func (t Tree) Get(key []byte) []byte {
	if k, v := t.From(key); bytes.Equal(k, key) {
		return v
	}
	return nil
}

// Under visits, in order, the entries whose keys begin with prefix.
func (t Tree) Under(prefix []byte, visit func(k, v []byte) error) error {
	var next []byte
	for k, v := t.From(prefix); k != nil && bytes.HasPrefix(k, prefix); k, v = t.From(next) {
		if err := visit(k, v); err != nil {
			return err
		}
		next = append(append(next[:0], k...), 0)
	}
	return nil
}

// bucket returns a nested bucket that must exist.
func (t Tree) bucket(name []byte) Tree {
	head := t.Get(name)
	require(head != nil, "a bucket is missing")
	if root := native.Uint64(head); root != 0 {
		t.top = t.page(root)
	} else {
		t.top = head[bucketHeadBytes:]
	}
	return t
}

// offset is where a value that the tree returned lies in the file.
func (t Tree) offset(value []byte) int64 {
	return int64(uintptr(unsafe.Pointer(unsafe.SliceData(value))) - uintptr(unsafe.Pointer(unsafe.SliceData(t.file))))
}
