package llamacpp

import (
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/dustin/go-humanize"

	"rekindle/backend/internal/memfile"
	"rekindle/internal/portable"
)

// The engine saves and restores a slot only through a name in slot_dir. Every turn passes a
// whole slot, so where it can the name is a link to a file in memory, and no disk is written.

// memoryShare is the part of the available memory, one in so many, that hand-overs may hold.
// What counts as available includes the page cache, and so the weights that the engine has mapped.
const memoryShare = 4

// Tests replace these.
var (
	system    = os.DirFS("/") // where the available memory is read from
	isRAMDisk = memfile.IsRAMDisk
)

var errCannotFollow = errors.New("the engine cannot follow a link to rekindle's memory, as when it runs in another container")

// transferFile is a hand-over file while the engine can reach it.
type transferFile struct {
	*os.File
	name     string // within slot_dir
	inMemory bool
	unlink   func() // takes the name away; it must come before Close
}

// transfers is what a run has learned about its hand-overs.
type transfers struct {
	linksWork bool            // the engine has saved through one
	noLinks   error           // why it never will
	latest    error           // why the latest hand-over was not through memory
	logged    time.Time       // when that was last said
	spare     <-chan *os.File // see keepSpare
}

// filePrefix tells this backend's files from those of others that share the directory.
func (r *run) filePrefix() string {
	return "rekindle-" + digest(r.env.Client.Base(), r.server.model)[:8] + "-"
}

// newFile makes a file for about size bytes, in memory if that is wanted and possible.
// It is made here and not by the engine, so that its mode is 0600. It uses or closes spare, which may be nil.
func (r *run) newFile(size int64, inMemory bool, spare *os.File) (transferFile, error) {
	if err := os.MkdirAll(r.slotDir, 0o700); err != nil {
		spare.Close()
		return transferFile{}, err
	}
	path := filepath.Join(r.slotDir, r.filePrefix()+rand.Text()+".slot")
	var whyNot error
	if inMemory {
		var file transferFile
		file, whyNot = r.newMemoryFile(path, size, spare)
		if whyNot == nil {
			r.transfers.latest = nil
			return file, nil
		}
	}
	file, err := portable.OpenFile(path, os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o600)
	if err == nil && whyNot != nil {
		r.noteNotInMemory(whyNot)
	}
	return transferFile{file, filepath.Base(path), false, func() { _ = os.Remove(path) }}, err
}

func (r *run) newMemoryFile(path string, size int64, file *os.File) (_ transferFile, err error) {
	if r.transfers.noLinks != nil {
		return transferFile{}, r.transfers.noLinks
	}
	if file == nil {
		file, err = memfile.Create()
	}
	if err != nil {
		if !r.transfers.linksWork {
			r.transfers.noLinks = err
		}
		return transferFile{}, err
	}
	var unlink func()
	if room := r.memoryRoom(); size > room {
		err = fmt.Errorf("a slot of about %s does not fit in the %s of memory that can be spared", humanize.IBytes(uint64(size)), humanize.IBytes(uint64(room)))
	} else {
		unlink, err = memfile.Link(file, path)
	}
	if err != nil {
		file.Close()
		return transferFile{}, err
	}
	return transferFile{file, filepath.Base(path), true, unlink}, nil
}

// memoryRoom is what another hand-over may take, beside those that wait for their commit.
func (r *run) memoryRoom() int64 {
	var held int64
	r.spooled.Lock()
	for _, h := range r.spool {
		if h.inMemory {
			held += h.size
		}
	}
	r.spooled.Unlock()
	// Memory counts against the limits of whichever process writes it.
	available := memfile.Available(system, os.Getpid(), r.process.PID)
	return max((available+held)/memoryShare-held, 0)
}

// noteNotInMemory logs a lasting cause once, and a passing one every ten minutes.
func (r *run) noteNotInMemory(cause error) {
	t := &r.transfers
	said := t.noLinks != nil && errors.Is(t.latest, t.noLinks) || t.noLinks == nil && time.Since(t.logged) < 10*time.Minute
	t.latest = cause
	if !said && !isRAMDisk(r.slotDir) {
		t.logged = time.Now()
		r.env.Log.Warn("slots are handed over through files in slot_dir; a RAM disk there would spare the SSD", "slot_dir", r.slotDir, "cause", cause)
	}
}

// describeTransfers is for doctor.
func (r *run) describeTransfers() string {
	switch {
	case isRAMDisk(r.slotDir):
		return fmt.Sprintf("slots are handed over through memory: %s is a RAM disk", r.slotDir)
	case r.transfers.latest != nil:
		return fmt.Sprintf("slots are handed over through files in %s (%v); a RAM disk there would spare the SSD", r.slotDir, r.transfers.latest)
	}
	return fmt.Sprintf("slots of up to %s are handed over through memory, and larger ones through files in %s", humanize.IBytes(uint64(r.memoryRoom())), r.slotDir)
}

// slotSizes foretell the size of a slot file, which the engine tells only after writing it.
type slotSizes struct {
	Token       int64 // of the rows
	State       int64 // of one state, without its window
	WindowToken int64
}

func sizesOf(f *slotFile) (s slotSizes) {
	if f.target == nil {
		return slotSizes{Token: f.size / int64(max(len(f.tokens), 1))}
	}
	for _, m := range []*memory{f.target, f.draft} {
		if m == nil {
			continue
		}
		s.Token, s.State = s.Token+m.layout().tokenBytes(), s.State+m.state.size
		if w := m.window; w != nil {
			s.WindowToken, s.State = s.WindowToken+w.tokenBytes(), s.State-int64(w.count())*w.tokenBytes()
		}
	}
	return s
}

// expectedSize is that of a copy of a slot with so many tokens.
func (r *run) expectedSize(at, tokens int) int64 {
	s, window, states := r.profile.Sizes, tokens, 1
	if r.profile.Window > 0 {
		window = min(tokens, r.profile.Window+r.settings.MicroBatch)
	}
	if held := r.slots[at].held; r.profile.Checkpoints && held != nil {
		states += len(held.checkpoints) + 1 // the engine also takes one at the last user message
	}
	return int64(tokens)*max(s.Token, r.profile.Rows.tokenBytes()) + int64(states)*(s.State+int64(window)*s.WindowToken)
}

// tokensIn is how many a slot holds, or else the most that it can.
func (r *run) tokensIn(at int) int {
	s := r.slots[at]
	switch {
	case s.tokens > 0:
		return s.tokens
	case s.request != nil && s.request.outcomeSoFar().PromptTokens > 0:
		return s.request.outcome.PromptTokens + max(s.request.outcome.CompletionTokens, 0)
	}
	return r.props.context
}
