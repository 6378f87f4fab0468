package route

import (
	"time"

	"rekindle/internal/meter"
)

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
	var prefill, restore, yield meter.Ratio
	for _, o := range options {
		prefill = prefill.With(o.pace.prefill.at(now), 1)
		restore = restore.With(o.pace.restore.at(now), 1)
		yield = yield.With(o.pace.yield.at(now), 1)
	}
	usual.prefill = prefill.Or(assumedPrefill)
	return rates{usual.prefill, restore.Or(assumedRestoreShare * usual.prefill), yield.Or(1)}
}

// ratio is a measurement that expires: a replica that was once measured slow gets no traffic to clear its name with.
type ratio struct {
	sums    meter.Ratio
	expires time.Time
}

func (r *ratio) at(now time.Time) meter.Ratio {
	if !now.Before(r.expires) {
		return meter.Ratio{}
	}
	return r.sums
}

func (r *ratio) add(now time.Time, above, below float64) {
	const kept, lifetime = 0.95, 10 * time.Minute
	r.sums, r.expires = r.at(now).With(meter.Ratio{Above: above, Below: below}, kept), now.Add(lifetime)
}

func (r *ratio) or(now time.Time, otherwise float64) float64 { return r.at(now).Or(otherwise) }
