package nextturn

import "rekindle/proxy/wire"

// client is traffic that is likely to behave alike.
type client struct {
	tenant, model, agent string
	format               *wire.Format
}

// kind tells apart those replies to one client that fare differently.
type kind struct {
	client
	first    bool // many conversations end after it
	reasoned bool
	calls    bool
}

// A kind of traffic starts with full credit, and each prefill spends one. So it stops when no next turn comes, and
// goes on for as long as one in three does.
const (
	fullCredit = 6
	// usedCredit is earned by a next turn that uses its prefill.
	usedCredit = 3
	// One that came without a prefill earns less, since a prefill might have been wrong.
	unpreparedCredit = 1
	// wrongCredit is what a next turn costs that had no use for its prefill.
	wrongCredit = 2
)

// record is how prefills have fared for one kind of traffic. The zero value is for one that is new.
type record struct {
	spent int
	// needless counts the latest prefills that found the reply in the engine already, as the template repeats it.
	// One proves little: the same conversation may have been there before.
	needless int
}

func (r record) worthTrying() bool { return r.needless < 2 && r.spent < fullCredit }

func (r *record) earn(credit int) { r.spent = min(max(r.spent-credit, 0), 2*fullCredit) }

// recent is a map that forgets what has not been set for long.
type recent[K comparable, V any] struct{ newer, older map[K]V }

const recentEntries = 4096

func (r *recent[K, V]) get(key K) V {
	if value, found := r.newer[key]; found {
		return value
	}
	return r.older[key]
}

func (r *recent[K, V]) set(key K, value V) {
	if r.newer == nil || len(r.newer) >= recentEntries {
		r.newer, r.older = map[K]V{}, r.newer
	}
	r.newer[key] = value
}

func (r *recent[K, V]) delete(key K) {
	delete(r.newer, key)
	delete(r.older, key)
}
