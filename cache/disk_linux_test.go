package cache

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"rekindle/cache/internal/boltfile"
)

const smallDisk = 32 << 20

// ownDisk reruns the test in a process with its own mounts, which needs no root. There it returns a new file system, and here "".
func ownDisk(t *testing.T, kind string) string {
	if os.Getenv(childVariable) == t.Name() {
		dir := t.TempDir()
		if err := syscall.Mount(kind, dir, kind, 0, fmt.Sprint("size=", smallDisk)); err != nil {
			t.Skip("cannot mount: ", err)
		}
		t.Cleanup(func() { must(t, syscall.Unmount(dir, syscall.MNT_DETACH)) })
		return dir
	}
	t.Parallel()
	child := exec.Command(os.Args[0], "-test.run=^"+t.Name()+"$", "-test.v")
	child.Env = append(os.Environ(), childVariable+"="+t.Name())
	child.SysProcAttr = &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS}
	if os.Geteuid() != 0 {
		child.SysProcAttr.Cloneflags = syscall.CLONE_NEWUSER
		child.SysProcAttr.UidMappings = []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}}
		child.SysProcAttr.GidMappings = []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}}
	}
	out, err := child.CombinedOutput()
	if errors.Is(err, os.ErrPermission) || bytes.Contains(out, []byte("--- SKIP")) {
		t.Skipf("this system lets no test mount a file system: %v\n%s", err, out)
	}
	if err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	return ""
}

// fillDisk takes every free byte, as another program might.
func fillDisk(t *testing.T, disk string) (path string) {
	f, err := os.CreateTemp(disk, "other")
	must(t, err)
	defer f.Close()
	if _, err := f.Write(make([]byte, smallDisk)); !errors.Is(err, syscall.ENOSPC) {
		t.Fatalf("the disk is not full: %v", err)
	}
	return f.Name()
}

// megabyte is a chain of about that size.
func megabyte(seed int) prompt { return newPrompt(seed, 40, 25_000) }

func expectErased(t *testing.T, s *Store, p prompt) {
	t.Helper()
	file, last := readFile(t, kvPath(s)), len(p.Tokens)
	for i := 0; i < last; i += 4 {
		if kv := p.kv(i, i+4); bytes.Contains(file, kv[:64]) || bytes.Contains(file, kv[len(kv)-64:]) || bytes.Contains(file, appendTokens(nil, p.Tokens[i:i+4])) {
			t.Fatalf("kv.db still has the block at token %d", i)
		}
	}
}

func TestOnASmallDiskTheStoreEvictsAndLeavesRoom(t *testing.T) {
	disk := ownDisk(t, "tmpfs")
	if disk == "" {
		return
	}
	s, err := Open(Options{Dir: disk})
	must(t, err)
	defer s.Close()
	for i := range 80 {
		megabyte(i).save(t, s).expect(t, s, 40)
		if c := s.Counters(); c.MinFree != smallDisk/20 || c.DiskFree < c.MinFree || c.MaxBytes > smallDisk {
			t.Fatalf("after %d saves: %+v", i, c)
		}
	}
	if c := s.Counters(); c.Errors+c.SavesDropped != 0 || heldBytes(t, s) < smallDisk*2/3 {
		t.Errorf("holds %d bytes: %+v", heldBytes(t, s), c)
	}
	must(t, s.CheckDisk(ctx))
	must(t, s.Compact(ctx))
	checkWhole(t, s)
}

func TestAnImportThatMustEvictOnAFullDiskNeedsAVerifiedFile(t *testing.T) {
	disk := ownDisk(t, "tmpfs")
	if disk == "" {
		return
	}
	p, file := largeExport(t)
	s := open(t, Options{Dir: disk})
	old := newPrompt(5, 88, 250_000).save(t, s)
	if _, err := s.Import(ctx, bytes.NewReader(file), ImportOptions{}); !errors.Is(err, ErrUnverified) || !errors.Is(err, ErrRefused) {
		t.Fatalf("got %v", err)
	}
	old.expect(t, s, 88)
	must(t, VerifyExport(bytes.NewReader(file)))
	importInto(t, s, file, ImportOptions{Verified: true})
	p.expect(t, s, 42)
}

func TestTheStoreGivesRoomBackWhenSomethingElseFillsTheDisk(t *testing.T) {
	disk := ownDisk(t, "tmpfs")
	if disk == "" {
		return
	}
	s := open(t, Options{Dir: disk, MinFree: 4 << 20})
	pinned := megabyte(99).save(t, s)
	must(t, s.Pin(ctx, "kept", pinned.Chain))
	for i := range 20 {
		megabyte(i).save(t, s)
	}
	others := []string{fillDisk(t, disk)}
	must(t, s.budget.Upkeep(ctx))
	if c := s.Counters(); c.DiskFree < 4<<20 || c.DiskFree > 8<<20 {
		t.Errorf("%+v", c)
	}
	pinned.expect(t, s, 40)
	megabyte(19).expect(t, s, 40)
	megabyte(20).save(t, s).expect(t, s, 40)

	for range 8 {
		others = append(others, fillDisk(t, disk))
		_ = s.budget.Upkeep(ctx) // CheckDisk tells the result
	}
	if err := s.CheckDisk(ctx); err == nil || !strings.Contains(err.Error(), "min_free") {
		t.Errorf("with no room left, CheckDisk gave %v", err)
	}
	for _, path := range others {
		must(t, os.Remove(path))
	}
	megabyte(21).save(t, s).expect(t, s, 40)
	must(t, s.CheckDisk(ctx))
	checkWhole(t, s)
}

func TestAFileThatIsMostlyHolesIsShortenedAlsoWithoutRoomForACopy(t *testing.T) {
	disk := ownDisk(t, "tmpfs")
	if disk == "" {
		return
	}
	for _, full := range []bool{false, true} {
		s := open(t, Options{Dir: filepath.Join(disk, "store")})
		for i := range 24 {
			megabyte(i).of(fmt.Sprint(i < 16)).save(t, s)
		}
		if full { // the store gives back 11 of the other tenant's 16 MiB, and has no room for a copy of the 8 that stay
			s.SetMinFree(s.Counters().DiskFree + 11<<20)
		}
		must(t, s.Purge(ctx, new("true")))
		must(t, s.budget.Upkeep(ctx))
		if c := s.Counters(); dirBytes(t, s.Dir()) > 2*c.Bytes || c.Errors != 0 || c.DiskFree < c.MinFree {
			t.Errorf("full %v: the files are %d bytes long: %+v", full, dirBytes(t, s.Dir()), c)
		}
		for i := 16; i < 24; i++ {
			megabyte(i).of("false").expect(t, s, 40)
		}
		expectErased(t, s, megabyte(15).of("true"))
		checkWhole(t, s)
		must(t, errors.Join(s.Close(), os.RemoveAll(s.Dir())))
	}
}

func TestPurgingWorksOnAFullDiskAlsoAfterARestart(t *testing.T) {
	disk := ownDisk(t, "tmpfs")
	if disk == "" {
		return
	}
	s := open(t, Options{Dir: disk, MinFree: 1})
	for i := range 12 {
		megabyte(i).of(fmt.Sprint(i)).save(t, s)
	}
	must(t, s.Purge(ctx, new("0"))) // now every free page is a hole, and no commit can do without the disk
	for _, i := range []int{8, 9} {
		if i == 9 {
			must(t, s.Close())
			fillDisk(t, disk)
			s = open(t, s.opts)
		}
		fillDisk(t, disk)
		must(t, s.Purge(ctx, new(fmt.Sprint(i))))
		expectErased(t, s, megabyte(i))
		megabyte(11).of("11").expect(t, s, 40)
		checkWhole(t, s)
	}
	fillDisk(t, disk)
	must(t, s.Purge(ctx, nil))
	expectErased(t, s, megabyte(11))
}

func TestARepairNeedsNoRoomForASecondCopy(t *testing.T) {
	disk := ownDisk(t, "tmpfs")
	if disk == "" {
		return
	}
	all := conversations(20, 5, 70_000) // 70% of the disk
	opts, file := damagedCopy(t, Options{Dir: disk}, all)
	must(t, os.WriteFile(filepath.Join(disk, "kv.db"+boltfile.DamagedSuffix), file, 0o600))
	s := open(t, opts)
	if lost := lostShare(t, s, all); lost > 0 {
		t.Errorf("%.0f%% is lost: %+v", 100*lost, s.Counters())
	}
	checkWhole(t, s)
}

func TestAPurgeWritesZerosWhereThereAreNoHoles(t *testing.T) {
	disk := ownDisk(t, "ramfs") // which does not tell its size either
	if disk == "" {
		return
	}
	s := open(t, Options{Dir: disk})
	gone, kept := megabyte(1).of("a").save(t, s), megabyte(2).save(t, s)
	must(t, s.Purge(ctx, new("a")))
	expectErased(t, s, gone)
	kept.expect(t, s, 40)
	must(t, s.CheckDisk(ctx))
	checkWhole(t, s)
}

func TestAPurgeGivesItsRoomBackInTheSameFile(t *testing.T) {
	s := open(t, Options{})
	for i := range 9 {
		megabyte(i).of(fmt.Sprint(i%3)).save(t, s)
	}
	before, err := os.Stat(kvPath(s))
	must(t, err)
	size := s.blocks.File.Size()
	must(t, s.Purge(ctx, new("1")))
	if after, _ := os.Stat(kvPath(s)); !os.SameFile(before, after) || size-s.blocks.File.Size() < 3_000_000 {
		t.Errorf("the file went from %d to %d bytes, or was replaced", size, s.blocks.File.Size())
	}
	s = reopen(t, s)
	for i := range 9 {
		if p := megabyte(i).of(fmt.Sprint(i % 3)); i%3 == 1 {
			expectErased(t, s, p)
		} else {
			p.expect(t, s, 40)
		}
	}
}
