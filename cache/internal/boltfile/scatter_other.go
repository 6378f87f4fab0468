//go:build !linux

package boltfile

import "os"

func readScattered(file *os.File, into Buffers, offset int64) error {
	for _, buffer := range into {
		if _, err := file.ReadAt(buffer, offset); err != nil {
			return err
		}
		offset += int64(len(buffer))
	}
	return nil
}
