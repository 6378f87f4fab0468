package boltfile

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/fnv"
	"io"
	"os"

	bolt "go.etcd.io/bbolt"
)

// bbolt trusts its own pages, so their structure is checked here before a write follows
// it. Lookups use a reader of their own (tree.go). bbolt's Tx.Check will not do:
//
//   - A cycle among pages overflows its stack, which no recover catches.
//   - It reads a page of every blob. On a cold file of 1 GiB that takes over ten times
//     as long (BenchmarkPageCheckBesideBbolts), and the first save waits for it.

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
	file             *os.File
	meta             []byte
	pages, filePages uint64 // those in use or free, and those that the file has
	stopped          func() error
	nesting          int      // of the bucket being checked; the root's is 0
	seen             []uint64 // a bit for each page; nil if only a few are visited
	claimed          uint64   // counts those bits
	way              [][]byte // if set, only the pages that lead to this key are checked at each nesting; all of them for a nil key
}

// newPageChecker takes the file's latest commit. Like its methods, it must run under guard.
func newPageChecker(f *os.File) *pageChecker {
	info, err := f.Stat()
	if err != nil {
		panic(failure{err})
	}
	c := &pageChecker{file: f, meta: newestMeta(f), filePages: uint64(info.Size() / PageBytes), stopped: func() error { return nil }}
	c.pages = native.Uint64(c.meta[40:])
	require(c.pages <= c.filePages, "the file is truncated")
	return c
}

// checkHeadAt checks what opening a file reads: the meta pages and the freelist.
func checkHeadAt(path string) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	if info, err := f.Stat(); err != nil || info.Size() == 0 {
		return err
	}
	return proveSound(func() { newPageChecker(f).claimFreePages() })
}

// checkPages checks all that a write can trip over. Nothing may write meanwhile.
func checkPages(ctx context.Context, f *os.File) error {
	return guard(func() error { return newPageChecker(f).checkAll(ctx) })
}

func (c *pageChecker) checkAll(ctx context.Context) error {
	c.stopped = ctx.Err
	return cmp.Or(proveSound(func() {
		c.claimFreePages()
		c.checkTree()
		// A page that is neither in use nor free is part of a tree that has been cut off, and no sweep would erase it.
		require(c.claimed == c.pages-2 || ctx.Err() != nil, "a page cannot be reached")
	}), ctx.Err())
}

func (c *pageChecker) checkTree() { c.tree(c.page(native.Uint64(c.meta[16:])), 0, nil, nil) }

func proveSound(check func()) error {
	err := guard(func() error {
		check()
		return nil
	})
	if errors.Is(err, errPanic) { // nothing but the file's bytes can have caused it
		return fmt.Errorf("%w: %v", ErrDamaged, err)
	}
	return err
}

// require ends what guard is running, with proof of damage.
func require(ok bool, complaint string) {
	if !ok {
		panic(failure{fmt.Errorf("%w: %s", ErrDamaged, complaint)})
	}
}

func read(f *os.File, offset, size int64) []byte {
	b := make([]byte, size)
	readAt(f, b, offset)
	return b
}

// readAt ends what guard is running if it fails.
func readAt(file *os.File, into []byte, offset int64) {
	_, err := file.ReadAt(into, offset)
	require(offset >= 0 && !errors.Is(err, io.EOF), "a page lies outside the file")
	if err != nil { // the system's error may pass, and says nothing about the file
		panic(failure{fmt.Errorf("at byte %d: %w", offset, err)})
	}
}

// checkMeta finds what would make Begin panic. A commit may be writing one of the two pages meanwhile.
func checkMeta(f *os.File) error {
	return guard(func() error {
		newestMeta(f)
		return nil
	})
}

func validMeta(meta []byte) bool {
	sum := fnv.New64a()
	sum.Write(meta[:metaBytes-8])
	return sum.Sum64() == native.Uint64(meta[metaBytes-8:])
}

// newestMeta is the one that bbolt will use. Either will do: the next commit overwrites the other.
func newestMeta(f *os.File) []byte {
	first, second := read(f, pageHeaderBytes, metaBytes), read(f, PageBytes+pageHeaderBytes, metaBytes)
	require(validMeta(first) || validMeta(second), "both meta pages fail their checksums")
	if !validMeta(first) || validMeta(second) && native.Uint64(second[48:]) > native.Uint64(first[48:]) {
		return second
	}
	return first
}

func (c *pageChecker) claim(id uint64) {
	require(id >= 2 && id < c.pages, "a page id is out of range")
	if c.seen == nil {
		return
	}
	require(c.seen[id/64]&(1<<(id%64)) == 0, "a page is used twice")
	c.seen[id/64] |= 1 << (id % 64)
	c.claimed++
}

type page struct {
	offset, size int64
	flags        uint16
	count        int64
	head         []byte // its first PageBytes
}

func (c *pageChecker) page(id uint64) page {
	c.claim(id)
	p := page{offset: int64(id) * PageBytes}
	p.head = read(c.file, p.offset, PageBytes)
	require(native.Uint64(p.head) == id, "a page has the wrong id")
	p.flags, p.count = native.Uint16(p.head[8:]), int64(native.Uint16(p.head[10:]))
	overflow := uint64(native.Uint32(p.head[12:]))
	require(c.way == nil || overflow < maxOverflow, "a page is too long")
	for i := range overflow {
		c.claim(id + 1 + i)
	}
	p.size = int64(overflow+1) * PageBytes
	return p
}

func (c *pageChecker) slice(p page, from, size int64) []byte {
	require(size >= 0 && size <= p.size-from, "an element lies outside its page")
	if from+size <= int64(len(p.head)) {
		return p.head[from : from+size]
	}
	return read(c.file, p.offset+from, size)
}

// freelistHead returns the freelist's page, where its ids begin, and their count.
func (c *pageChecker) freelistHead() (p page, from, count int64) {
	p = c.page(native.Uint64(c.meta[32:]))
	require(p.flags == freelistPage, "the freelist is missing")
	if p.count != longFreelist {
		return p, pageHeaderBytes, p.count
	}
	count = int64(native.Uint64(p.head[pageHeaderBytes:]))
	require(uint64(count) < c.pages, "the freelist is too long")
	return p, pageHeaderBytes + 8, count
}

// freelist returns the ids of the free pages, eight bytes each.
func (c *pageChecker) freelist() []byte {
	p, from, count := c.freelistHead()
	return c.slice(p, from, 8*count)
}

// claimFreePages begins to watch for pages that are used twice.
func (c *pageChecker) claimFreePages() {
	c.seen = make([]uint64, c.pages/64+1)
	for ids := c.freelist(); len(ids) > 0; ids = ids[8:] {
		c.claim(native.Uint64(ids))
	}
}

// wanted is the one key to be reached in the bucket that is being checked, or nil for all.
func (c *pageChecker) wanted() []byte {
	if c.nesting < len(c.way) {
		return c.way[c.nesting]
	}
	return nil
}

// tree checks the pages under p, whose keys must rise from low and stay below high. A nil bound is none.
func (c *pageChecker) tree(p page, depth int, low, high []byte) {
	require(depth < maxTreeDepth, "the tree is too deep")
	require(p.flags == leafPage || p.flags == branchPage && p.count > 0, "a page is neither branch nor leaf")
	keys, wanted := make([][]byte, 0, p.count+1), c.wanted()
	for i := range p.count {
		at := pageHeaderBytes + i*pageElementBytes
		e := c.slice(p, at, pageElementBytes)
		if p.flags == leafPage {
			e = e[4:] // its flags
		}
		size := int64(native.Uint32(e[4:]))
		require(size > 0 && size <= bolt.MaxKeySize, "a key has an impossible length")
		key := c.slice(p, at+int64(native.Uint32(e)), size)
		// bbolt finds a child in its parent by the child's first key, so the two must be equal.
		require(i == 0 && (low == nil || bytes.Equal(key, low)) || i > 0 && bytes.Compare(key, keys[i-1]) > 0, "keys are out of order")
		require(high == nil || bytes.Compare(key, high) < 0, "keys are out of order")
		keys = append(keys, key)
		if p.flags == branchPage && wanted == nil {
			readSoon(c.file, int64(native.Uint64(e[8:]))*PageBytes, PageBytes)
		}
	}
	require(p.count > 0 || low == nil, "a leaf is empty")
	keys = append(keys, high)
	for i := int64(0); i < p.count && c.stopped() == nil; i++ {
		at := pageHeaderBytes + i*pageElementBytes
		e := c.slice(p, at, pageElementBytes)
		if p.flags == branchPage {
			if wanted == nil || (i == 0 || bytes.Compare(keys[i], wanted) <= 0) && (i == p.count-1 || bytes.Compare(wanted, keys[i+1]) < 0) {
				c.tree(c.page(native.Uint64(e[8:])), depth+1, keys[i], keys[i+1])
			}
			continue
		}
		flags, from, size := native.Uint32(e), at+int64(native.Uint32(e[4:]))+int64(len(keys[i])), int64(native.Uint32(e[12:]))
		require(from+size <= p.size && flags <= bucketValue, "a value lies outside its page, or is of no known kind")
		if flags == bucketValue && (wanted == nil || bytes.Equal(keys[i], wanted)) {
			c.bucket(p, depth, from, size)
		}
	}
}

func (c *pageChecker) bucket(p page, depth int, from, size int64) {
	require(size >= bucketHeadBytes, "a bucket has no header")
	c.nesting++
	defer func() { c.nesting-- }()
	bucket := c.slice(p, from, bucketHeadBytes)
	if root := native.Uint64(bucket); root != 0 && c.nesting > 1 { // a blob: reading its header would cost a seek
		for i := range overflowOf(native.Uint64(bucket[8:]), PageBytes) + 1 {
			c.claim(root + i)
		}
		return
	} else if root != 0 {
		c.tree(c.page(root), depth+1, nil, nil)
		return
	}
	head := c.slice(p, from+bucketHeadBytes, size-bucketHeadBytes)
	require(native.Uint16(head[8:]) == leafPage, "an inline bucket is no leaf")
	c.tree(page{size: int64(len(head)), flags: leafPage, count: int64(native.Uint16(head[10:])), head: head}, depth+1, nil, nil)
}
