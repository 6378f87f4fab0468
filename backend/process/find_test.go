package process

import (
	"net"
	"os"
	"os/exec"
	"slices"
	"testing"
	"time"
)

func TestAListenerIsFoundWithItsArgumentsAndFolder(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	url := "http://" + listener.Addr().String()
	info, found := Listener(t.Context(), url)
	if !found || info.PID != os.Getpid() || !slices.Equal(info.Args, os.Args) || info.Dir == "" || !info.Running() {
		t.Errorf("found %v: process %d with %q in %q", found, info.PID, info.Args, info.Dir)
	}
	listener.Close()
	if _, found := Listener(t.Context(), url); found {
		t.Error("a closed port has a listener")
	}
}

func TestAProcessThatNobodyHasWaitedForCountsAsGone(t *testing.T) {
	child := exec.Command("sleep", "600")
	if err := child.Start(); err != nil {
		t.Fatal(err)
	}
	defer func() { _ = child.Wait() }() // it reports the kill
	info, err := Describe(child.Process.Pid)
	if err != nil || !info.Running() {
		t.Errorf("a live process is not running: %v", err)
	}
	if err := child.Process.Kill(); err != nil {
		t.Fatal(err)
	}
	for deadline := time.Now().Add(time.Minute); info.Running(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("a zombie counts as running")
		}
	}
}
