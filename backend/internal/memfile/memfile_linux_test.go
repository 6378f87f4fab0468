package memfile

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/fstest"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestAvailableMemoryIsTheLeastThatAnyLimitLeaves(t *testing.T) {
	for name, c := range map[string]struct {
		files map[string]string
		want  int64
	}{
		"no group":     {nil, 8192},
		"no limit":     {map[string]string{"proc/1/cgroup": "0::/a\n", "sys/fs/cgroup/a/memory.max": "max\n", "sys/fs/cgroup/a/memory.current": "7000\n"}, 8192},
		"over a limit": {map[string]string{"proc/1/cgroup": "0::/\n", "sys/fs/cgroup/memory.high": "10\n", "sys/fs/cgroup/memory.current": "20\n"}, 0},
		"a limit above the other process's group": {map[string]string{
			"proc/2/cgroup": "0::/a/b:c\n", "sys/fs/cgroup/a/memory.max": "5000\n", "sys/fs/cgroup/a/memory.current": "4000\n",
			"sys/fs/cgroup/a/memory.stat": "active_file 9\ninactive_file 500\n",
		}, 1500},
		"version 1, in a container": {map[string]string{
			"proc/1/cgroup": "5:cpu:/x\n4:memory:/docker/x\n", "sys/fs/cgroup/memory/memory.limit_in_bytes": "5000\n",
			"sys/fs/cgroup/memory/memory.usage_in_bytes": "4000\n", "sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 200\n",
		}, 1200},
	} {
		root := fstest.MapFS{"proc/meminfo": {Data: []byte("MemTotal: 99 kB\nMemAvailable:      8 kB\n")}}
		for path, text := range c.files {
			root[path] = &fstest.MapFile{Data: []byte(text)}
		}
		if got := Available(root, 1, 2); got != c.want {
			t.Errorf("%s: got %d, want %d", name, got, c.want)
		}
	}
}

func TestALinkThatOutlivesItsProcessLeadsToNoOtherFile(t *testing.T) {
	file, err := Create()
	must(t, err)
	defer file.Close()
	path := filepath.Join(t.TempDir(), "slot")
	unlink, err := Link(file, path)
	must(t, err)
	must(t, os.WriteFile(path, []byte("KV"), 0o666))
	if info, _ := file.Stat(); info.Size() != 2 || info.Mode().Perm() != 0o600 {
		t.Errorf("the file has %d bytes, and the mode %v", info.Size(), info.Mode())
	}

	// The links are put back as a crash would leave them, and the descriptor that they lead through is another file's.
	outer, _ := os.Readlink(path)
	inner, _ := os.Readlink(path + ".fd")
	unlink()
	must(t, os.Symlink(outer, path))
	must(t, os.Symlink(inner, path+".fd"))
	other, err := os.Create(filepath.Join(t.TempDir(), "other"))
	must(t, err)
	defer other.Close()
	if now, _ := os.Readlink(filepath.Dir(outer)); !strings.HasSuffix(now, "other") {
		t.Fatalf("the descriptor was not used again: %q", now)
	}
	if err := os.WriteFile(path, []byte("KV"), 0o666); err == nil {
		t.Error("a write through the old link succeeded")
	}
}
