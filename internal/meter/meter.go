// Package meter estimates rates from samples, of which recent and large ones weigh most.
// The choice between loading and computing, the shared tier and routing all measure with it.
package meter

import "time"

// Ratio divides two sums in which older samples fade. The zero value has no sample.
type Ratio struct{ Above, Below float64 }

// With returns the ratio after one more sample. The earlier ones keep this share of their weight.
func (r Ratio) With(sample Ratio, kept float64) Ratio {
	return Ratio{kept*r.Above + sample.Above, kept*r.Below + sample.Below}
}

// Or gives the ratio, or otherwise if there is no sample.
func (r Ratio) Or(otherwise float64) float64 {
	if r.Below <= 0 {
		return otherwise
	}
	return r.Above / r.Below
}

// Rate is an amount a second that follows a change within a few samples.
type Rate struct{ ratio Ratio }

// With returns the rate after one more sample.
func (r Rate) With(amount float64, took time.Duration) Rate {
	return Rate{r.ratio.With(Ratio{amount, took.Seconds()}, 0.7)}
}

// PerSecond is 0 until there is a sample.
func (r Rate) PerSecond() float64 { return r.ratio.Or(0) }
