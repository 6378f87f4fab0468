//go:build !linux && !darwin && !windows

package boltfile

import (
	"errors"
	"os"
)

func punchHole(_ *os.File, _, _ int64) error { return errors.ErrUnsupported }
