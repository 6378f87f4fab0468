package budget

import (
	"testing"
	"time"
)

func TestWritesCountForAWholeDayAndThenNoMore(t *testing.T) {
	l, start := openLedger(nil, 0), time.Date(2030, 1, 1, 9, 59, 0, 0, time.UTC)
	l.spend(100, start)
	l.spend(10, start.Add(12*time.Hour))
	for after, want := range map[time.Duration]int64{24 * time.Hour: 110, 25 * time.Hour: 10, 37 * time.Hour: 0, -1000 * time.Hour: 0} {
		if got, _ := l.spent(start.Add(after)); got != want {
			t.Errorf("after %v, %d bytes count, want %d", after, got, want)
		}
	}
}
