//go:build !linux

package plugin

import "errors"

// Only Linux has memory that can be passed as a file and is never written to a disk.

func newRing(int64) (*ring, error) { return nil, errors.ErrUnsupported }

func (fileWriter) Write([]byte) (int, error) { return 0, errors.ErrUnsupported }
