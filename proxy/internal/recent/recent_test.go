package recent

import "testing"

func TestTheLatestEntriesStayAndOldOnesGo(t *testing.T) {
	var m Map[int, bool]
	const last = 2*generation + 7
	for key := range last + 1 {
		m.Put(key, true)
	}
	if m.Get(0) || !m.Get(last) || !m.Get(last-generation) {
		t.Errorf("it holds %d and %d entries", len(m.newer), len(m.older))
	}
}
