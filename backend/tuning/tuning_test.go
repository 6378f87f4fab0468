package tuning

import (
	"path/filepath"
	"testing"
)

func TestAPerplexityThatWasNotPrintedIsMeasuredAgain(t *testing.T) {
	dir := t.TempDir()
	silentOnce := []string{"sh", "-c", `[ -e "$0" ] && echo "PPL = 8.5"; touch "$0"`, filepath.Join(dir, "ran")}
	if got, err := RunPerplexity(t.Context(), silentOnce, filepath.Join(dir, "log")); got != 8.5 || err != nil {
		t.Errorf("got %v, %v", got, err)
	}
}
