package portable

import (
	"errors"
	"os"
	"path/filepath"
)

// UnfinishedSuffix ends the name of what a kill during ReplaceFile leaves beside the file.
const UnfinishedSuffix = ".new"

// ReplaceFile writes a file of mode 0600. A reader, or a process that starts
// after a crash, finds the old content or the new, and never a part.
func ReplaceFile(path string, content []byte) error {
	file, err := os.CreateTemp(filepath.Dir(path), "."+filepath.Base(path)+".*"+UnfinishedSuffix)
	if err != nil {
		return err
	}
	defer os.Remove(file.Name()) // still there only after a failure
	_, err = file.Write(content)
	if err := errors.Join(err, file.Sync(), file.Close()); err != nil {
		return err
	}
	return Rename(file.Name(), path)
}
