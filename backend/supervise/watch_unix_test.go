//go:build unix

package supervise

import (
	"syscall"
	"testing"

	"rekindle/backend/process"
)

func TestAFrozenEngineIsKilledAndStartedAgain(t *testing.T) {
	b := watch(t, fakeEngine(t))
	first := await(t, b, isUp)
	frozen := enginePID(t, b)
	defer b.Busy()()
	if err := syscall.Kill(frozen, syscall.SIGSTOP); err != nil {
		t.Fatal(err)
	}
	await(t, b, func(s Status) bool { return s.Up && s.Identity.Run != first.Identity.Run })
	if _, err := process.Describe(frozen); err == nil {
		t.Error("the frozen engine is still there")
	}
}
