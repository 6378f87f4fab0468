package portable

import (
	"errors"
	"io/fs"
	"os"
)

// RemoveIfThere removes a file. One that does not exist is no error.
func RemoveIfThere(path string) error {
	if err := os.Remove(path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}
