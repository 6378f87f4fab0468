package budget

import (
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"rekindle/cache/internal/boltfile"
	"rekindle/internal/portable"
)

// Each pin has a sealed file of its own, so that it outlives a damaged kv.db, and damage to it costs no other pin.

const pinSuffix = ".pin"

func (b *Budget) pinDir() string { return filepath.Join(filepath.Dir(b.store.File.Path), "pins") }

// pinPath is safe for any name, also where the file system ignores letter case.
func (b *Budget) pinPath(name string) string {
	sum := sha256.Sum256([]byte(name))
	return filepath.Join(b.pinDir(), hex.EncodeToString(sum[:16])+pinSuffix)
}

// readPins returns the oldest first.
func (b *Budget) readPins() (pins []*pin) {
	entries, err := os.ReadDir(b.pinDir())
	if !errors.Is(err, fs.ErrNotExist) {
		b.store.Report("read the pins", err)
	}
	for _, entry := range entries {
		path, p := filepath.Join(b.pinDir(), entry.Name()), &pin{}
		if strings.HasSuffix(path, portable.UnfinishedSuffix) {
			_ = os.Remove(path) // left by a kill; the next start tries again
		}
		if !strings.HasSuffix(path, pinSuffix) {
			continue
		}
		if err := readSealed(path, &p.PinRecord); err != nil {
			b.store.Report("read the pins", fmt.Errorf("%s: %w; pin its prompt again", path, err))
			if errors.Is(err, boltfile.ErrDamaged) {
				_ = os.Remove(path) // no purge could tell whose tokens it holds
			}
			continue
		}
		pins = append(pins, p)
	}
	slices.SortFunc(pins, func(a, b *pin) int { return a.Created.Compare(b.Created) })
	return pins
}

func (b *Budget) writePin(record PinRecord) error { return writeSealed(b.pinPath(record.Name), record) }

func readSealed(path string, record any) error {
	sealed, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	return boltfile.UnsealJSON(sealed, record)
}

// writeSealed leaves the old file or the new one, whenever it is cut short.
func writeSealed(path string, record any) error {
	text, _ := json.Marshal(record) // plain data
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	return portable.ReplaceFile(path, boltfile.Seal(text))
}

func (b *Budget) removePinFile(name string) error { return portable.RemoveIfThere(b.pinPath(name)) }
