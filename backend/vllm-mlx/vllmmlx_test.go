//go:build e2e

package vllmmlx

import (
	"testing"

	"rekindle/backend/enginetest"
)

const python = "vllm-mlx/bin/python"

func TestTheFormatsOnDiskWorkWithTheOlderMLXLM(t *testing.T) {
	enginetest.PluginTests(t, python, "../mlx/tests/test_layout.py")
	enginetest.PluginTests(t, python, "../mlx/tests/test_prompt_cache.py")
}

func TestOnlyTheCountsOfAReplyChange(t *testing.T) {
	enginetest.PluginTests(t, python, "tests/test_usage.py")
}

func TestTheServersMultimodalCachesKeepSaltsApart(t *testing.T) {
	enginetest.PluginTests(t, python, "tests/test_multimodal.py")
}

func TestABatchKeepsPaddingOutOfRecurrentState(t *testing.T) {
	enginetest.PluginTests(t, python, "tests/test_batch.py")
}

func TestStoredKeysAndPayloadsStayAsReleased(t *testing.T) {
	enginetest.PluginTests(t, python, "../mlx/tests/test_golden.py")
}
