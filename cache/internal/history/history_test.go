package history

import (
	"path/filepath"
	"testing"
	"time"
)

func open(t *testing.T, path string) *History {
	h, err := Open(path, 256<<10, 0, func(step string, err error) { t.Errorf("%s: %v", step, err) })
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { h.File.Close() })
	return h
}

// newRecord shares no hash with that of another prompt.
func newRecord(prompt, hashes int) *Record {
	r := &Record{Backend: "a", Run: "1", At: time.Now()}
	for i := range hashes {
		r.Hashes = append(r.Hashes, PrefixHash{uint64(prompt<<16 + i), 1024 * i})
	}
	return r
}

func knows(h *History, prompt int) bool { return len(h.Last(newRecord(prompt, 1).Hashes)) > 0 }

func TestHistoryDropsItsOldestRecordsToStaySmall(t *testing.T) {
	path := filepath.Join(t.TempDir(), "history.db")
	h := open(t, path)
	for i := range 3000 {
		h.Record(newRecord(i, 2+i%50))
		if i%20 == 0 {
			h.Flush()
		}
	}
	h.Flush()
	h.File.Close()
	h = open(t, path)
	if size := h.File.Size(); size > h.File.MaxSize || knows(h, 0) || !knows(h, 2999) {
		t.Errorf("the file has %d bytes and %d records", size, h.own.records.Len())
	}
}
