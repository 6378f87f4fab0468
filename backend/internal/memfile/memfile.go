// Package memfile passes a large file to another process without a disk: the file lives in memory,
// and the other process opens it by a path in a directory that both know. It needs Linux.
//
// Invariants:
//
//   - The memory goes with the last process that has the file open, however that ends.
//   - A link leads to its own file or to nothing, whoever follows it and whenever.
package memfile

import (
	"io/fs"
	"math"
	"path"
	"strconv"
	"strings"
)

// Available is how much more memory these processes can take without swapping or passing a limit of their
// control groups. root is the file system that has proc and sys. A process that cannot be seen sets no limit.
func Available(root fs.FS, pids ...int) int64 {
	available := 1024 * number(root, "proc/meminfo", "MemAvailable:")
	for _, pid := range pids {
		groups, _ := fs.ReadFile(root, path.Join("proc", strconv.Itoa(pid), "cgroup"))
		for line := range strings.Lines(string(groups)) {
			_, line, _ = strings.Cut(strings.TrimSpace(line), ":")
			controller, group, _ := strings.Cut(line, ":")
			if files, ok := controllers[controller]; ok {
				available = min(available, files.available(root, group))
			}
		}
	}
	return max(available, 0)
}

// groupFiles names what a version of control groups says about memory.
type groupFiles struct {
	mount, usage, reclaimable string
	limits                    []string
}

var controllers = map[string]groupFiles{
	"":       {"sys/fs/cgroup", "memory.current", "inactive_file ", []string{"memory.max", "memory.high"}},
	"memory": {"sys/fs/cgroup/memory", "memory.usage_in_bytes", "total_inactive_file ", []string{"memory.limit_in_bytes"}},
}

// available looks at the group and all above it. In a container only the last of those may exist.
func (f groupFiles) available(root fs.FS, group string) int64 {
	const unlimited = 1 << 62 // version 1 writes a number above this
	available := int64(math.MaxInt64)
	for group = path.Clean("/" + group); ; group = path.Dir(group) {
		dir := path.Join(f.mount, group)
		for _, name := range f.limits {
			if limit := number(root, path.Join(dir, name), ""); limit > 0 && limit < unlimited {
				used := number(root, path.Join(dir, f.usage), "") - number(root, path.Join(dir, "memory.stat"), f.reclaimable)
				available = min(available, limit-used)
			}
		}
		if group == "/" {
			return available
		}
	}
}

// number reads the one after a label at the start of a line. It is 0 if there is none.
func number(root fs.FS, name, label string) int64 {
	text, _ := fs.ReadFile(root, name)
	_, rest, _ := strings.Cut("\n"+string(text), "\n"+label)
	for field := range strings.FieldsSeq(rest) {
		n, _ := strconv.ParseInt(field, 10, 64)
		return n
	}
	return 0
}
