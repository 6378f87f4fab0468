package main

import (
	"runtime/debug"
	"testing"
)

func TestAPlainBuildNamesTheCommitThatGoRecorded(t *testing.T) {
	revision := debug.BuildSetting{Key: "vcs.revision", Value: "0123456789abcdef0123456789abcdef01234567"}
	for want, settings := range map[string][]debug.BuildSetting{
		"":                   {{Key: "GOOS", Value: "linux"}},
		"0123456789ab":       {revision, {Key: "vcs.modified", Value: "false"}},
		"0123456789ab-dirty": {{Key: "vcs.modified", Value: "true"}, revision},
	} {
		if got := recordedCommit(settings); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}
