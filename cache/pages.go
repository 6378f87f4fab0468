package cache

import (
	"encoding/binary"
	"fmt"
	"hash/fnv"
	"os"
)

// bbolt trusts its own pages. A cycle in the tree or a wild count exhausts the
// stack or the heap, which no recover catches, so the structure is checked here
// before bbolt follows it.

const (
	pageHeaderBytes  = 16
	pageElementBytes = 16
	metaBytes        = 64
	bucketHeadBytes  = 16
	maxTreeDepth     = 32

	branchPage   = 0x01
	leafPage     = 0x02
	freelistPage = 0x10
	bucketValue  = 0x01
	longFreelist = 0xFFFF
)

var native = binary.NativeEndian

type pageChecker struct {
	file      *os.File
	pageSize  int64
	pages     uint64
	seen      []uint64 // a bit for each page
	everyLeaf bool
}

// checkPagesAt checks what a read can trip over: the meta pages, the freelist and the branches.
func checkPagesAt(path string) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	return checkPages(f, false)
}

// checkPages with everyLeaf also checks what a write can trip over. Nothing may write meanwhile.
func checkPages(f *os.File, everyLeaf bool) error {
	info, err := f.Stat()
	if err != nil || info.Size() == 0 {
		return err
	}
	c := &pageChecker{file: f, everyLeaf: everyLeaf}
	return guard(func() error {
		meta := c.newestMeta()
		c.pages = native.Uint64(meta[40:])
		c.require(c.pages <= uint64(info.Size()/c.pageSize), "the file is truncated")
		c.seen = make([]uint64, c.pages/64+1)
		c.freelist(native.Uint64(meta[32:]))
		c.tree(native.Uint64(meta[16:]), 0, true)
		return nil
	})
}

// require panics, as a slice out of range in a damaged page does; guard reports both.
func (c *pageChecker) require(ok bool, complaint string) {
	if !ok {
		panic(complaint)
	}
}

func (c *pageChecker) read(offset, size int64) []byte {
	b := make([]byte, size)
	if _, err := c.file.ReadAt(b, offset); err != nil {
		panic(fmt.Sprintf("at byte %d: %v", offset, err))
	}
	return b
}

func (c *pageChecker) newestMeta() []byte {
	readMeta := func(offset int64) []byte {
		meta := c.read(offset+pageHeaderBytes, metaBytes)
		sum := fnv.New64a()
		sum.Write(meta[:metaBytes-8])
		c.require(sum.Sum64() == native.Uint64(meta[metaBytes-8:]), "a meta page fails its checksum")
		return meta
	}
	first := readMeta(0)
	c.pageSize = int64(native.Uint32(first[8:]))
	if second := readMeta(c.pageSize); native.Uint64(second[48:]) > native.Uint64(first[48:]) {
		return second
	}
	return first
}

func (c *pageChecker) claim(id uint64) {
	c.require(id >= 2 && id < c.pages, "a page id is out of range")
	c.require(c.seen[id/64]&(1<<(id%64)) == 0, "a page is used twice")
	c.seen[id/64] |= 1 << (id % 64)
}

type page struct {
	offset, size int64
	flags        uint16
	count        int64
	head         []byte // its first pageSize bytes
}

func (c *pageChecker) page(id uint64) page {
	c.claim(id)
	p := page{offset: int64(id) * c.pageSize}
	p.head = c.read(p.offset, c.pageSize)
	c.require(native.Uint64(p.head) == id, "a page has the wrong id")
	p.flags, p.count = native.Uint16(p.head[8:]), int64(native.Uint16(p.head[10:]))
	overflow := uint64(native.Uint32(p.head[12:]))
	for i := range overflow {
		c.claim(id + 1 + i)
	}
	p.size = int64(overflow+1) * c.pageSize
	return p
}

func (c *pageChecker) slice(p page, from, size int64) []byte {
	c.require(size >= 0 && size <= p.size-from, "an element lies outside its page")
	if from+size <= int64(len(p.head)) {
		return p.head[from : from+size]
	}
	return c.read(p.offset+from, size)
}

func (c *pageChecker) freelist(id uint64) {
	p, from := c.page(id), int64(pageHeaderBytes)
	c.require(p.flags == freelistPage, "the freelist is missing")
	if p.count == longFreelist {
		p.count, from = int64(native.Uint64(p.head[from:])), from+8
		c.require(uint64(p.count) < c.pages, "the freelist is too long")
	}
	for ids := c.slice(p, from, 8*p.count); len(ids) > 0; ids = ids[8:] {
		c.claim(native.Uint64(ids))
	}
}

// tree checks the pages under id, and reports whether id is a leaf.
func (c *pageChecker) tree(id uint64, depth int, openBuckets bool) bool {
	c.require(depth < maxTreeDepth, "the tree is too deep")
	p := c.page(id)
	if p.flags == leafPage {
		c.leaf(p, depth, openBuckets)
		return true
	}
	c.require(p.flags == branchPage && p.count > 0, "a page is neither branch nor leaf")
	overLeaves := false
	for i := range p.count {
		at := pageHeaderBytes + i*pageElementBytes
		e := c.slice(p, at, pageElementBytes)
		c.require(at+int64(native.Uint32(e))+int64(native.Uint32(e[4:])) <= p.size, "a key lies outside its page")
		if child := native.Uint64(e[8:]); overLeaves && !openBuckets {
			c.claim(child) // the tree is balanced, so this is a leaf like its sibling
		} else {
			overLeaves = c.tree(child, depth+1, openBuckets)
		}
	}
	return false
}

func (c *pageChecker) leaf(p page, depth int, openBuckets bool) {
	for i := range p.count {
		at := pageHeaderBytes + i*pageElementBytes
		e := c.slice(p, at, pageElementBytes)
		value, size := at+int64(native.Uint32(e[4:]))+int64(native.Uint32(e[8:])), int64(native.Uint32(e[12:]))
		c.require(value+size <= p.size, "a value lies outside its page")
		if !openBuckets || native.Uint32(e)&bucketValue == 0 {
			continue
		}
		c.require(size >= bucketHeadBytes, "a bucket has no header")
		if root := native.Uint64(c.slice(p, value, bucketHeadBytes)); root != 0 {
			c.tree(root, depth+1, c.everyLeaf)
			continue
		}
		head := c.slice(p, value+bucketHeadBytes, size-bucketHeadBytes)
		inline := page{size: int64(len(head)), count: int64(native.Uint16(head[10:])), head: head}
		c.require(native.Uint16(head[8:]) == leafPage, "an inline bucket is no leaf")
		c.leaf(inline, depth+1, false)
	}
}
