//go:build e2e

package vllm

import (
	"testing"

	"rekindle/backend/enginetest"
)

func TestTheConnectorOnTheCPUBuildsScheduler(t *testing.T) {
	enginetest.VLLMTests(t, nil, "test_connector", "test_traffic", "test_pages")
}

func TestTheConnectorOnTheNewestReleasesScheduler(t *testing.T) {
	enginetest.VLLMTests(t, []string{enginetest.Tool(t, "vllm-newest")}, "test_connector", "test_traffic")
}
