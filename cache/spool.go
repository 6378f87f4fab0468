package cache

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"

	"rekindle/cache/internal/archive"
	"rekindle/cache/internal/budget"
)

const spoolPrefix = ".rekindle-import-"

// ErrUnverified refuses an import that must evict, if the disk has no room to verify it first. ImportOptions.Verified needs no room.
var ErrUnverified = budget.Refuse("the import must evict, and the disk has no room to verify it first")

// spool holds the rest of an import that must evict. A pipe can be read only once,
// and damage that was found only on the way into the store would have cost what was evicted.
type spool struct {
	store  *Store
	reader *archive.Reader
	file   *os.File
}

// fill verifies what the reader has left, and has it go on from a copy of that.
func (s *spool) fill() (err error) {
	left := s.reader.Left()
	if left == 0 {
		return s.reader.Finish()
	}
	if !s.store.budget.HasRoomBeside(left) {
		return fmt.Errorf("%w (%s); import it from a file instead of a pipe, or free some room", ErrUnverified, inUnits(left))
	}
	if s.file, err = os.CreateTemp(s.store.opts.Dir, spoolPrefix); err != nil {
		return err
	}
	_ = os.Remove(s.file.Name()) // so that not even a kill leaves it; Windows refuses, and has removeSpools
	w := bufio.NewWriter(s.file)
	if err := s.reader.VerifyRest(w); err != nil {
		return err
	}
	s.reader.ContinueFrom(bufio.NewReader(io.NewSectionReader(s.file, 0, left)))
	return w.Flush()
}

func (s *spool) remove() {
	if s.file != nil {
		s.file.Close()
		_ = os.Remove(s.file.Name()) // it is gone already, except on Windows
	}
}

// removeSpools removes what a kill has left. If it cannot, the next start tries again.
func removeSpools(dir string) {
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		if strings.HasPrefix(entry.Name(), spoolPrefix) {
			_ = os.Remove(filepath.Join(dir, entry.Name()))
		}
	}
}
