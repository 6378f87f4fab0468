//go:build !linux

package memfile

import (
	"errors"
	"os"
)

var errNotLinux = errors.New("only Linux can give another process a path to a file in memory")

// Create always fails here.
func Create() (*os.File, error) { return nil, errNotLinux }

// Seal always fails here.
func Seal(*os.File) error { return errNotLinux }

// Link always fails here.
func Link(*os.File, string) (unlink func(), err error) { return nil, errNotLinux }

// IsRAMDisk cannot tell here.
func IsRAMDisk(string) bool { return false }

// Reserve does nothing here.
func Reserve(*os.File, int64) (huge bool) { return false }

// Map always fails here.
func Map(*os.File, int64) (memory []byte, unmap func(), err error) { return nil, nil, errNotLinux }
