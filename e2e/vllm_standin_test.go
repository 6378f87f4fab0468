//go:build e2e

package e2e

import (
	"bytes"
	"os/exec"
	"testing"

	"rekindle/backend/enginetest"
	"rekindle/bench/rig/rigtest"
)

func TestVLLMsNewestReleaseKeepsKVThroughDamageSleepNewWeightsAndAStall(t *testing.T) {
	t.Setenv("REKINDLE", rigtest.Binary)
	enginetest.VLLMTests(t, []string{enginetest.Tool(t, "vllm-newest")}, "test_engine")
}

func TestTheGPUCheckPassesOnCPUTensors(t *testing.T) {
	t.Setenv("OMP_NUM_THREADS", "1")
	python := enginetest.Tool(t, "vllm/bin/python")
	out, err := exec.Command("make", "-C", "..", "gpu-check", "DEVICE=cpu", "TOKENS=768", "PYTHON="+python, "REKINDLE="+rigtest.Binary).CombinedOutput()
	if err != nil || !bytes.Contains(out, []byte("Every byte came back in all 6 layouts")) {
		t.Errorf("%v: %s", err, out)
	}
}
