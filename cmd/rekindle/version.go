package main

import (
	"cmp"
	"fmt"
	"runtime/debug"
)

// version is also that of the packages, which read it from this line.
const version = "1.1.0"

// commit is set with the linker's -X, because Go records none in a git worktree or with -buildvcs=false.
var commit string

func describeVersion() string {
	var recorded string
	if build, ok := debug.ReadBuildInfo(); ok {
		recorded = recordedCommit(build.Settings)
	}
	return fmt.Sprintf("%s (commit %s)", version, cmp.Or(commit, recorded, "unknown"))
}

// recordedCommit has the form of `git describe --always --dirty --abbrev=12`.
func recordedCommit(settings []debug.BuildSetting) string {
	var revision, dirty string
	for _, setting := range settings {
		switch {
		case setting.Key == "vcs.revision":
			revision = setting.Value
		case setting.Key == "vcs.modified" && setting.Value == "true":
			dirty = "-dirty"
		}
	}
	return fmt.Sprintf("%.12s%s", revision, dirty)
}
