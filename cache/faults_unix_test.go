//go:build unix

package cache

import (
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"rekindle/cache/internal/boltfile"
)

// isolated reruns the test in a process of its own, which may change its limits and its user. It returns true there.
func isolated(t *testing.T) bool {
	if os.Getenv(childVariable) == t.Name() {
		return true
	}
	child := exec.Command(os.Args[0], "-test.run=^"+t.Name()+"$", fmt.Sprint("-all-faults=", *allFaults))
	child.Env = append(os.Environ(), childVariable+"="+t.Name())
	if out, err := child.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	return false
}

// A limit on file size stands in for the full disk: it fails both a file's growth and a write in the middle of a commit.
func TestFullDiskFailsSavesAndLosesNothing(t *testing.T) {
	t.Parallel()
	if !isolated(t) {
		return
	}
	var limit syscall.Rlimit
	must(t, syscall.Getrlimit(syscall.RLIMIT_FSIZE, &limit))
	random, failures := rand.New(rand.NewPCG(10, 10)), 0
	for range faultCount(20, 500) {
		s := open(t, Options{Dir: memoryDir(t), MaxSize: 16 << 20})
		kept, late := newPrompt(1, 10, 5000).save(t, s), newPrompt(2, 40, 70_000)
		must(t, syscall.Setrlimit(syscall.RLIMIT_FSIZE, &syscall.Rlimit{Cur: random.Uint64N(8 << 20 >> random.IntN(10)), Max: limit.Max}))
		s.History().Record(newRecord("a", "late"))
		s.history.Flush()
		for _, err := range []error{s.Save(ctx, late.Chain, late.block), late.trySnapshot(s), s.Compact(ctx)} {
			if err != nil {
				failures++
			}
		}
		if random.IntN(2) == 0 {
			s.Close()
			s = open(t, s.opts)
			s.History().Record(newRecord("a", "late"))
		}
		kept.expect(t, s, 10)
		late.restore(t, s)
		late.restoreSnapshot(t, s)
		must(t, syscall.Setrlimit(syscall.RLIMIT_FSIZE, &limit))
		late.save(t, s).snapshot(t, s)
		s = reopen(t, s)
		late.expect(t, s, 40)
		late.expectSnapshot(t, s, 40)
		kept.expect(t, s, 10)
		if checkWhole(t, s); lastBackends(s, "late") != "a" {
			t.Error("the prefix record was not written once there was room")
		}
		must(t, s.Close())
		must(t, os.RemoveAll(s.Dir()))
	}
	if failures == 0 {
		t.Error("the limit failed no write")
	}
}

// dropRoot makes file modes count, which root ignores. It changes the whole process, so the test must be isolated.
func dropRoot(t *testing.T) {
	if os.Geteuid() == 0 {
		must(t, syscall.Seteuid(65534))
		t.Cleanup(func() { must(t, syscall.Seteuid(0)) })
	}
}

func TestReadOnlyDirectoryMissesUntilItCanBeWritten(t *testing.T) {
	if !isolated(t) {
		return
	}
	dropRoot(t)
	dir, p := memoryDir(t), newPrompt(1, 8, 1000)
	must(t, os.Chmod(dir, 0o500))
	for _, dir := range []string{filepath.Join(dir, "absent"), dir} {
		s := open(t, Options{Dir: dir})
		s.History().Record(newRecord("a", "x"))
		if p.expect(t, s, 0); s.Save(ctx, p.Chain, p.block) == nil || s.Counters().Errors == 0 || lastBackends(s, "x") != "a" {
			t.Errorf("%+v", s.Counters())
		}
		must(t, s.Close())
	}
	s := open(t, Options{Dir: dir})
	must(t, os.Chmod(dir, 0o700))
	p.save(t, s).expect(t, s, 8)
}

func descriptorOf(t *testing.T, path string) int {
	var named, open syscall.Stat_t
	must(t, syscall.Stat(path, &named))
	for fd := range 1024 {
		if syscall.Fstat(fd, &open) == nil && open.Dev == named.Dev && open.Ino == named.Ino {
			return fd
		}
	}
	t.Fatalf("%s is not open", path)
	return -1
}

func TestNeitherAPanicNorAPassingReadErrorIsTakenForDamage(t *testing.T) {
	s := open(t, Options{})
	p := newPrompt(1, 8, 5000).save(t, s)
	if err := s.blocks.File.View(func(boltfile.Tx) error { panic("a fault of the program") }); !AlreadyCounted(err) {
		t.Errorf("the panic gave %v", err)
	}

	// For a while, the file's descriptor cannot be read from.
	m, fd := s.Match(p.Chain), descriptorOf(t, kvPath(s))
	kept, err := syscall.Dup(fd)
	must(t, err)
	defer syscall.Close(kept)
	writeOnly, err := os.OpenFile(kvPath(s), os.O_WRONLY, 0)
	must(t, err)
	defer writeOnly.Close()
	exclusively(t, s, func() {
		must(t, unix.Dup2(int(writeOnly.Fd()), fd))
		if n, err := s.Load(ctx, m, func(int, []byte) error { return nil }); n > 0 || err == nil {
			t.Errorf("%d blocks were read: %v", n, err)
		}
		must(t, unix.Dup2(kept, fd))
	})

	newPrompt(2, 8, 100).save(t, s)
	if p.expect(t, s, 8); s.blocks.File.Replaced.Load() != 0 {
		t.Error("the file was begun again")
	}
}

func TestDamagedFileThatCannotBeReadIsKeptForALaterRepair(t *testing.T) {
	if !isolated(t) {
		return
	}
	dropRoot(t)
	for _, purge := range []bool{false, true} {
		all := conversations(5, 4, 100)
		opts, file := damagedCopy(t, Options{Dir: memoryDir(t)}, all)
		path := filepath.Join(opts.Dir, "kv.db"+boltfile.DamagedSuffix)
		must(t, os.WriteFile(path, file, 0o200))
		s := open(t, opts)
		late := newPrompt(9, 8, 100).of("b").save(t, s)
		must(t, os.Chmod(path, 0o600))
		want := 0.0
		if purge {
			must(t, s.Purge(ctx, new("")))
			want = 1
		}
		s = reopen(t, s)
		if lost := lostShare(t, s, all); lost != want {
			t.Errorf("with purge %v, %.0f%% is lost", purge, 100*lost)
		}
		late.expect(t, s, 8)
		checkWhole(t, s)
	}
}
