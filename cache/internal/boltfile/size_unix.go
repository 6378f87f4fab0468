//go:build unix

package boltfile

import (
	"os"
	"syscall"
)

func openData(path string, flag int, mode os.FileMode) (*os.File, error) {
	return os.OpenFile(path, flag, mode)
}

func sizeOnDisk(path string) int64 {
	var stat syscall.Stat_t
	if syscall.Stat(path, &stat) != nil {
		return 0
	}
	return min(stat.Size, 512*stat.Blocks)
}

// spanOf is about how far the file's pages reach.
func spanOf(path string) int64 {
	info, err := os.Stat(path)
	if err != nil {
		return 0
	}
	return info.Size()
}

func boltMaxSize(limit int64) int { return int(limit) }
