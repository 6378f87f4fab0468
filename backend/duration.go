package backend

import (
	"fmt"
	"math"
	"strings"
	"time"
)

// Duration is a time in a config file: "90s", "12h" or "30d".
// It is a struct so that a number without a unit is not read as nanoseconds.
type Duration struct{ time.Duration }

// UnmarshalText implements encoding.TextUnmarshaler.
func (d *Duration) UnmarshalText(text []byte) error {
	value, unit := strings.ToLower(strings.ReplaceAll(string(text), " ", "")), int64(1)
	if days, ok := strings.CutSuffix(value, "d"); ok {
		value, unit = days+"h", 24
	}
	parsed, err := time.ParseDuration(value)
	if err != nil || parsed < 0 || int64(parsed) > math.MaxInt64/unit {
		return fmt.Errorf(`%q is no duration; write one such as "90s", "12h" or "30d"`, text)
	}
	d.Duration = time.Duration(int64(parsed) * unit)
	return nil
}

// MarshalText implements encoding.TextMarshaler.
func (d Duration) MarshalText() ([]byte, error) { return []byte(d.String()), nil }
