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
	file     *os.File
	pageSize int64
	pages    uint64
	stopped  func() error
	nesting  int      // of the bucket being checked; the root's is 0
	seen     []uint64 // a bit for each page
}

// checkHeadAt checks what opening a file reads: the meta pages and the freelist.
func checkHeadAt(path string) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	return checkFile(f, func(*pageChecker, uint64) {})
}

// checkPages checks all that a write can trip over. Nothing may write meanwhile.
func checkPages(ctx context.Context, f *os.File) error {
	err := checkFile(f, func(c *pageChecker, root uint64) {
		c.stopped = ctx.Err
		c.tree(c.page(root), 0, nil, nil)
	})
	return cmp.Or(err, ctx.Err())
}

func checkFile(f *os.File, checkTree func(c *pageChecker, root uint64)) error {
	info, err := f.Stat()
	if err != nil || info.Size() == 0 {
		return err
	}
	c := &pageChecker{file: f, pageSize: PageBytes}
	err = guard(func() error {
		meta := c.newestMeta()
		c.pages = native.Uint64(meta[40:])
		require(c.pages <= uint64(info.Size()/c.pageSize), "the file is truncated")
		c.seen = make([]uint64, c.pages/64+1)
		c.freelist(native.Uint64(meta[32:]))
		checkTree(c, native.Uint64(meta[16:]))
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

func (c *pageChecker) read(offset, size int64) []byte {
	b := make([]byte, size)
	readAt(c.file, b, offset)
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
		(&pageChecker{file: f}).newestMeta()
		return nil
	})
}

func validMeta(meta []byte) bool {
	sum := fnv.New64a()
	sum.Write(meta[:metaBytes-8])
	return sum.Sum64() == native.Uint64(meta[metaBytes-8:])
}

// newestMeta is the one that bbolt will use. Either will do: the next commit overwrites the other.
func (c *pageChecker) newestMeta() []byte {
	first, second := c.read(pageHeaderBytes, metaBytes), c.read(PageBytes+pageHeaderBytes, metaBytes)
	require(validMeta(first) || validMeta(second), "both meta pages fail their checksums")
	if !validMeta(first) || validMeta(second) && native.Uint64(second[48:]) > native.Uint64(first[48:]) {
		return second
	}
	return first
}

func (c *pageChecker) claim(id uint64) {
	require(id >= 2 && id < c.pages, "a page id is out of range")
	require(c.seen[id/64]&(1<<(id%64)) == 0, "a page is used twice")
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
	require(native.Uint64(p.head) == id, "a page has the wrong id")
	p.flags, p.count = native.Uint16(p.head[8:]), int64(native.Uint16(p.head[10:]))
	overflow := uint64(native.Uint32(p.head[12:]))
	for i := range overflow {
		c.claim(id + 1 + i)
	}
	p.size = int64(overflow+1) * c.pageSize
	return p
}

func (c *pageChecker) slice(p page, from, size int64) []byte {
	require(size >= 0 && size <= p.size-from, "an element lies outside its page")
	if from+size <= int64(len(p.head)) {
		return p.head[from : from+size]
	}
	return c.read(p.offset+from, size)
}

func (c *pageChecker) freelist(id uint64) {
	p, from := c.page(id), int64(pageHeaderBytes)
	require(p.flags == freelistPage, "the freelist is missing")
	if p.count == longFreelist {
		p.count, from = int64(native.Uint64(p.head[from:])), from+8
		require(uint64(p.count) < c.pages, "the freelist is too long")
	}
	for ids := c.slice(p, from, 8*p.count); len(ids) > 0; ids = ids[8:] {
		c.claim(native.Uint64(ids))
	}
}

// tree checks the pages under p, whose keys must rise from low and stay below high. A nil bound is none.
func (c *pageChecker) tree(p page, depth int, low, high []byte) {
	require(depth < maxTreeDepth, "the tree is too deep")
	require(p.flags == leafPage || p.flags == branchPage && p.count > 0, "a page is neither branch nor leaf")
	keys := make([][]byte, 0, p.count+1)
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
		if p.flags == branchPage {
			readSoon(c.file, int64(native.Uint64(e[8:]))*c.pageSize, c.pageSize)
		}
	}
	require(p.count > 0 || low == nil, "a leaf is empty")
	keys = append(keys, high)
	for i := int64(0); i < p.count && c.stopped() == nil; i++ {
		at := pageHeaderBytes + i*pageElementBytes
		if e := c.slice(p, at, pageElementBytes); p.flags == branchPage {
			c.tree(c.page(native.Uint64(e[8:])), depth+1, keys[i], keys[i+1])
		} else {
			c.value(p, depth, native.Uint32(e), at+int64(native.Uint32(e[4:]))+int64(len(keys[i])), int64(native.Uint32(e[12:])))
		}
	}
}

func (c *pageChecker) value(p page, depth int, flags uint32, from, size int64) {
	require(from+size <= p.size && flags <= bucketValue, "a value lies outside its page, or is of no known kind")
	if flags != bucketValue {
		return
	}
	require(size >= bucketHeadBytes, "a bucket has no header")
	c.nesting++
	defer func() { c.nesting-- }()
	bucket := c.slice(p, from, bucketHeadBytes)
	if root := native.Uint64(bucket); root != 0 && c.nesting > 1 { // a blob: reading its header would cost a seek
		for i := range overflowOf(native.Uint64(bucket[8:]), uint64(c.pageSize)) + 1 {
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
