//go:build unix

package process

import (
	"fmt"
	"os"
	"os/exec"
	"testing"
	"time"
)

func TestAGuardedGroupDoesNotOutliveItsParentForLong(t *testing.T) {
	if os.Getenv("BE_THE_PARENT") != "" {
		p, err := Start(Spec{Command: []string{"sleep", "600"}})
		if err != nil || p.Guard(time.Second) != nil {
			os.Exit(1)
		}
		fmt.Println(p.PID())
		os.Exit(0)
	}
	parent := exec.Command(os.Args[0], "-test.run", t.Name())
	parent.Env = append(os.Environ(), "BE_THE_PARENT=1")
	out, err := parent.Output()
	var pid int
	if _, unread := fmt.Sscan(string(out), &pid); err != nil || unread != nil {
		t.Fatalf("the parent gave %v and %q", err, out)
	}
	info, _ := Describe(pid) // on a busy machine it may have gone already
	defer info.KillGroup()
	for deadline := time.Now().Add(time.Minute); info.Running(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("the child is still there")
		}
	}
}
