package supervise

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"rekindle/backend/process"
)

// An engine may log a prompt. So its log is quoted only while it has served no request, and every purge empties it.

func (b *Backend) logPath() string { return b.enginePath(b.Name(), "log") }

// whyEnded explains a process that has ended by itself. Every tenant may be shown the error, and rekindle logs it.
func (b *Backend) whyEnded(p *process.Process, served bool) error {
	if !served {
		return p.Err()
	}
	kept := b.enginePath(b.Name(), "ended.log") // the next start empties the log
	if os.Rename(b.logPath(), kept) != nil {
		kept = b.logPath()
	}
	return fmt.Errorf("the process ended (%s); its log is %s in the cache directory", p.Exit(), filepath.Base(kept))
}

// trimLog keeps the engine's log from eating into the cache directory's size.
func (b *Backend) trimLog() {
	if info, err := os.Stat(b.logPath()); err == nil && info.Size() > min(b.env.Store.Counters().MaxBytes/64, 4<<20) {
		_ = os.Truncate(b.logPath(), 0) // the engine appends, so it carries on from the start
	}
}

// EmptyLogs empties the log of every engine that has been started for a cache directory.
func EmptyLogs(dir string) error {
	entries, err := os.ReadDir(dir)
	for _, entry := range entries {
		if name := entry.Name(); strings.HasPrefix(name, "engine-") && strings.HasSuffix(name, ".log") {
			err = errors.Join(err, os.Truncate(filepath.Join(dir, name), 0))
		}
	}
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}
