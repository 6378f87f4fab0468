package route

import "time"

// rates are in seconds a byte of prompt.
type rates struct {
	prefill, restore float64
	yield            float64 // the share of what the store was given that it gives back
}

// Until something is measured: about 1,000 tokens a second, and a restore ten times as fast.
const (
	assumedPrefill      = 250e-6
	assumedRestoreShare = 0.1
)

// pace is what has been measured of one engine.
type pace struct {
	prefill, restore, yield ratio
	// crowding is the delay, in seconds, that each request in flight adds beyond its
	// prefill: next to nothing where replies are batched, a whole reply where they are not.
	crowding ratio
}

func (p *pace) or(now time.Time, usual rates) rates {
	return rates{p.prefill.or(now, usual.prefill), p.restore.or(now, usual.restore), p.yield.or(now, usual.yield)}
}

// usualPace pools the replicas' measurements. It stands in for one that has none.
func usualPace(now time.Time, options []option) (usual rates) {
	var all pace
	for _, o := range options {
		all.prefill.pool(now, o.pace.prefill)
		all.restore.pool(now, o.pace.restore)
		all.yield.pool(now, o.pace.yield)
	}
	prefill := all.prefill.or(now, assumedPrefill)
	return all.or(now, rates{prefill, assumedRestoreShare * prefill, 1})
}

// ratio divides two sums in which older samples fade, so that large samples count for more.
type ratio struct {
	above, below float64
	expires      time.Time
}

func (r *ratio) add(now time.Time, above, below float64) {
	const (
		fade = 0.95
		// A replica that was once measured slow gets no traffic to clear its name with.
		lifetime = 10 * time.Minute
	)
	if !r.known(now) {
		*r = ratio{}
	}
	r.above, r.below, r.expires = fade*r.above+above, fade*r.below+below, now.Add(lifetime)
}

func (r *ratio) known(now time.Time) bool { return r.below > 0 && now.Before(r.expires) }

func (r *ratio) or(now time.Time, otherwise float64) float64 {
	if !r.known(now) {
		return otherwise
	}
	return r.above / r.below
}

func (r *ratio) pool(now time.Time, other ratio) {
	if other.known(now) {
		r.above, r.below, r.expires = r.above+other.above, r.below+other.below, other.expires
	}
}
