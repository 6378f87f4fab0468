package cache

import (
	"bytes"
	"context"
	"errors"
	"os"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"
)

func TestLoadFromAColdDiskComesBackWholeAndCanBeCancelled(t *testing.T) {
	s := open(t, Options{MaxSize: 256 << 20})
	p := newPrompt(1, 30, 700_000).save(t, s).snapshot(t, s)
	restart := func() {
		must(t, s.Close())
		chill(t, kvPath(s))
		s = open(t, s.opts)
	}
	restart()
	p.expect(t, s, 30)
	p.expectSnapshot(t, s, 30)
	restart()
	leaving, leave := context.WithCancel(ctx)
	defer leave()
	if n, err := s.Load(leaving, s.Match(p.Chain), func(int, []byte) error { leave(); return nil }); n != 1 || !errors.Is(err, context.Canceled) {
		t.Errorf("loaded %d blocks: %v", n, err)
	}
}

func TestReadAheadBringsAColdMatchIntoThePageCache(t *testing.T) {
	s := open(t, Options{MaxSize: 256 << 20})
	p := newPrompt(1, 16, 700_000).save(t, s)
	must(t, s.Close())
	chill(t, kvPath(s))
	s = open(t, s.opts)
	file, err := os.Open(kvPath(s))
	must(t, err)
	defer file.Close()
	mapped, err := unix.Mmap(int(file.Fd()), 0, int(s.blocks.File.Size()), unix.PROT_READ, unix.MAP_SHARED)
	must(t, err)
	defer func() { must(t, unix.Munmap(mapped)) }()

	m, pages := s.Match(p.Chain), make([]byte, len(mapped)/os.Getpagesize()+1)
	defer s.ReadAhead(ctx, m)()
	eventually(t, "the match is resident", func() bool {
		_, _, _ = unix.Syscall(unix.SYS_MINCORE, uintptr(unsafe.Pointer(&mapped[0])), uintptr(len(mapped)), uintptr(unsafe.Pointer(&pages[0])))
		return int64(bytes.Count(pages, []byte{1})*os.Getpagesize()) >= m.Bytes()
	})
}
