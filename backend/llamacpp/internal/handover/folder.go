// Package handover moves whole slots between llama-server and rekindle, and between those copies and the store.
//
// The engine saves and restores a slot only through a name in its slot folder. Where
// it can, that name is a link to a file in rekindle's memory, so no disk is written.
//
// Invariants:
//
//   - A file has a name only during the engine's call, so no crash leaves KV behind.
//   - A prompt that must stay off the disk is never put in a real file.
package handover

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"github.com/dustin/go-humanize"

	"rekindle/backend/internal/memfile"
	"rekindle/backend/llamacpp/internal/client"
	"rekindle/backend/llamacpp/internal/digest"
	"rekindle/cache"
	"rekindle/internal/meter"
	"rekindle/internal/portable"
)

// Tests replace these.
var (
	system    fs.FS = os.DirFS("/") // where the available memory is read from
	isRAMDisk       = memfile.IsRAMDisk
)

var errCannotFollow = errors.New("the engine cannot follow a link to rekindle's memory, as when it runs in another container")

// Folder is one run's use of the engine's slot folder. It is safe for concurrent use.
type Folder struct {
	Dir       string
	Server    client.Server
	EnginePID int
	Store     cache.KV
	Log       *slog.Logger
	Tier      Tier
	// Its goroutines join Workers, and end with Life.
	Life    context.Context
	Workers *sync.WaitGroup

	mu        sync.Mutex
	linksWork bool            // the engine has saved through one
	noLinks   error           // why it never will
	latest    error           // why the latest hand-over was not through memory
	logged    time.Time       // when that was last said
	spare     <-chan *os.File // see keepSpare
	rate      meter.Rate      // bytes a second at which the engine saves
}

// namedFile is a hand-over file while the engine can reach it.
type namedFile struct {
	*os.File
	name     string // within the folder
	inMemory bool
	unlink   func() // takes the name away; it must come before Close
}

// prefix tells this backend's files from those of others that share the folder.
func (f *Folder) prefix() string {
	return "rekindle-" + digest.Of(f.Server.HTTP.Base(), f.Server.Model)[:8] + "-"
}

// Clean removes the names that a killed proxy left behind.
func (f *Folder) Clean() {
	entries, _ := os.ReadDir(f.Dir) // the probe reports a folder that cannot be used
	for _, entry := range entries {
		if strings.HasPrefix(entry.Name(), f.prefix()) {
			_ = os.Remove(filepath.Join(f.Dir, entry.Name()))
		}
	}
}

func (f *Folder) newPath() (string, error) {
	return filepath.Join(f.Dir, f.prefix()+rand.Text()+".slot"), os.MkdirAll(f.Dir, 0o700)
}

// onDisk makes the file here and not in the engine, so that its mode is 0600.
func (f *Folder) onDisk() (namedFile, error) {
	path, err := f.newPath()
	if err != nil {
		return namedFile{}, err
	}
	file, err := portable.OpenFile(path, os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o600)
	return namedFile{file, filepath.Base(path), false, func() { _ = os.Remove(path) }}, err
}

// link gives a file in memory a name.
func (f *Folder) link(file *os.File) (namedFile, error) {
	path, err := f.newPath()
	if err != nil {
		return namedFile{}, err
	}
	unlink, err := memfile.Link(file, path)
	return namedFile{file, filepath.Base(path), true, unlink}, err
}

// inMemory makes a file for about size bytes. It uses or closes spare, which may be nil.
func (f *Folder) inMemory(size int64, spare *os.File) (named namedFile, err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	file, err := spare, f.noLinks
	if file == nil && err == nil {
		if file, err = memfile.Create(); err != nil && !f.linksWork {
			f.noLinks = err
		}
	}
	if err == nil {
		err = f.makeRoom(size)
	}
	if err == nil {
		named, err = f.link(file)
	}
	if err != nil {
		file.Close()
		return namedFile{}, err
	}
	f.latest = nil
	return named, nil
}

// LinksWork reports whether the engine has saved a slot to rekindle's memory.
func (f *Folder) LinksWork() bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.linksWork
}

// memoryLimit is what all hand-overs together may take. That is a quarter of the available memory, or up to a half
// where they stand in for the engine's RAM cache. Available memory includes the weights that the engine has mapped.
func (f *Folder) memoryLimit() int64 {
	// Memory counts against the limits of whichever process writes it.
	total := memfile.Available(system, os.Getpid(), f.EnginePID) + f.Tier.memoryBytes()
	return max(total/4, min(f.Tier.Limit, total/2))
}

func (f *Folder) makeRoom(size int64) error {
	limit := f.memoryLimit()
	if size <= limit {
		f.Tier.shrink(limit - size)
	}
	if room := max(limit-f.Tier.memoryBytes(), 0); size > room {
		return fmt.Errorf("a slot of about %s does not fit in the %s of memory that can be spared", humanize.IBytes(uint64(size)), humanize.IBytes(uint64(room)))
	}
	return nil
}

// noteNotInMemory logs a lasting cause once, and a passing one every ten minutes.
func (f *Folder) noteNotInMemory(cause error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	said := f.noLinks != nil && errors.Is(f.latest, f.noLinks) || f.noLinks == nil && time.Since(f.logged) < 10*time.Minute
	f.latest = cause
	if !said && !isRAMDisk(f.Dir) {
		f.logged = time.Now()
		f.Log.Warn("slots are handed over through files in slot_dir; a RAM disk there would spare the SSD", "slot_dir", f.Dir, "cause", cause)
	}
}

// Describe is for doctor.
func (f *Folder) Describe() string {
	f.mu.Lock()
	defer f.mu.Unlock()
	switch {
	case isRAMDisk(f.Dir):
		return fmt.Sprintf("slots are handed over through memory: %s is a RAM disk", f.Dir)
	case f.latest != nil:
		return fmt.Sprintf("slots are handed over through files in %s (%v); a RAM disk there would spare the SSD", f.Dir, f.latest)
	}
	return fmt.Sprintf("slots of up to %s are handed over through memory, and larger ones through files in %s", humanize.IBytes(uint64(f.memoryLimit())), f.Dir)
}
