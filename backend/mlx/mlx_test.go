//go:build e2e

package mlx

import (
	"testing"

	"rekindle/backend/enginetest"
)

func TestTheFormatsOnDiskGiveBackWhatWasSaved(t *testing.T) {
	enginetest.PluginTests(t, "mlx/bin/python", "tests/test_layout.py")
}

func TestAModelsIdentityFollowsItsCodeAndNotItsRounding(t *testing.T) {
	enginetest.PluginTests(t, "mlx/bin/python", "tests/test_identity.py")
}

func TestStoredKeysAndPayloadsStayAsReleased(t *testing.T) {
	enginetest.PluginTests(t, "mlx/bin/python", "tests/test_golden.py")
}

func TestAPrefillHandsOverItsSnapshotsAndLaterPromptsResumeFromThem(t *testing.T) {
	enginetest.PluginTests(t, "mlx/bin/python", "tests/test_prompt_cache.py")
}
