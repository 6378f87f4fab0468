//go:build !linux

package llamacpp

import "os"

func reserve(*os.File, int64) {}
