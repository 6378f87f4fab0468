//go:build e2e

package e2e

import (
	"os"
	"testing"

	"golang.org/x/sys/unix"
)

func TestAFullDiskOrAStoreThatCannotBeWrittenFailsNoRequest(t *testing.T) {
	r := startExactLlamaCpp(t, "dense-a.gguf", "-np", "1", "--cache-ram", "0")
	stored, late := userSays(tinyText(1, 200)), userSays(tinyText(2, 200))
	want := chatWith(t, r, stored)
	missesWithTheRightReply := func(fault string) {
		t.Helper()
		chatWith(t, r, late)
		got := chatWith(t, r, stored)
		if got.says(t, want); got.Source == "disk" || settledStats(t, r).Cache.Errors == 0 {
			t.Errorf("%s: %+v, and it must be counted as an error", fault, got)
		}
	}

	// A limit on file size fails the proxy's writes to the store and to the slot folder alike.
	must(t, r.Settle(t.Context()))
	var usual unix.Rlimit
	must(t, unix.Prlimit(r.Proxy().PID(), unix.RLIMIT_FSIZE, nil, &usual))
	must(t, unix.Prlimit(r.Proxy().PID(), unix.RLIMIT_FSIZE, &unix.Rlimit{Cur: 8 << 10, Max: usual.Max}, nil))
	missesWithTheRightReply("a full disk")
	must(t, unix.Prlimit(r.Proxy().PID(), unix.RLIMIT_FSIZE, &usual, nil))
	must(t, r.Forget(t.Context()))
	chatWith(t, r, stored).is(t, "warm", "disk", 200).says(t, want)

	// Root ignores a directory's mode, but cannot write below a file.
	crash(t, r, func() {
		must(t, os.RemoveAll(r.StoreDir))
		must(t, os.WriteFile(r.StoreDir, nil, 0o400))
	})
	missesWithTheRightReply("a store that cannot be written")
}
