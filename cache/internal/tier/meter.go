package tier

import "time"

// Meter is a rate in which recent and large samples weigh most.
type Meter struct{ amount, seconds float64 }

// With returns the meter after one more sample.
func (m Meter) With(amount float64, took time.Duration) Meter {
	const kept = 0.7
	return Meter{kept*m.amount + amount, kept*m.seconds + took.Seconds()}
}

// PerSecond is 0 until there is a sample.
func (m Meter) PerSecond() float64 {
	if m.seconds <= 0 {
		return 0
	}
	return m.amount / m.seconds
}
