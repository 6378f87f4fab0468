package rig

import (
	"errors"
	"os/exec"
)

// startInOwnGroup refuses the watchdog, so no rig is made and the calls below are never reached.
func startInOwnGroup(*exec.Cmd) error {
	return errors.New("measuring starts and kills servers by their process groups, which needs Linux or macOS; on Windows, run this command in WSL")
}

func groupOf(int) int { return -1 }

func freeze(int) {}
