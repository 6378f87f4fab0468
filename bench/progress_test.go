package bench

import (
	"strings"
	"testing"
	"time"
)

func TestProgressInALogIsPlainLines(t *testing.T) {
	var log strings.Builder
	progress := NewProgress(&log)
	progress.ShowLeft(0, 2, "one\x1b[2J", 0)
	progress.ShowLeft(1, 2, "two", 1000*time.Hour)
	progress.Clear()
	if got := log.String(); !strings.HasPrefix(got, "0/2 one [2J\n1/2 two (about ") || !strings.HasSuffix(got, " left)\n") {
		t.Errorf("got %q", got)
	}
}
