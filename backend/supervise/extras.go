package supervise

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/cespare/xxhash/v2"

	"rekindle/backend"
	"rekindle/cache"
)

// An engine's Launch adds flags and variables to a backend's command. These extras must never leave the engine
// worse off than the command alone would, so it is started again with fewer in two cases:
//
//   - It has given up its own cache for rekindle's, but comes up unable to save.
//   - It exits over one of them, as an old build does, or one that cannot see the cache directory.

var errCannotSave = errors.New("it cannot save, so it is being started again with its own cache")

// extras is what is known of those of the current start.
type extras struct {
	names   []string // of the flags and variables that were added
	refused bool     // the engine has exited over one of them

	onTrial    atomic.Bool // they count on saving, and the engine has not come up yet
	failed     atomic.Bool // the engine that runs now is to be replaced
	cannotSave atomic.Bool // as the note says, which the store may lose
}

// endTrial is for when the process has gone, since the next server at its address may be someone else's.
func (e *extras) endTrial() {
	e.onTrial.Store(false)
	e.failed.Store(false)
}

// launcher is the engine whose Launch applies. Before its first start, a command of kind auto may be any.
func (b *Backend) launcher() (backend.Engine, bool) {
	kind := b.env.Config.Kind
	at := slices.IndexFunc(b.engines, func(e backend.Engine) bool {
		return e.Launch != nil && (kind == e.Kind || kind == "" || kind == "auto")
	})
	if at < 0 || !b.env.Started {
		return backend.Engine{}, false
	}
	return b.engines[at], true
}

func (b *Backend) command(persist bool) backend.Command {
	if e, ok := b.launcher(); ok {
		return e.Launch(b.env.Config, b.env.Store.Dir(), persist)
	}
	return backend.Command{Args: b.env.Config.Command}
}

func sumOf(c backend.Command) uint64 { return xxhash.Sum64String(fmt.Sprintf("%q", c)) }

// nextCommand is the one to start now.
func (b *Backend) nextCommand() backend.Command {
	command, withoutSaving := b.command(b.env.Persist), b.command(false)
	switch {
	case b.extras.refused:
		command = backend.Command{Args: b.env.Config.Command}
	case b.extras.cannotSave.Load(), string(b.cannotSaveNotes().Note(b.Name())) == b.setup():
		command = withoutSaving
	}
	b.extras.names = nil
	for _, added := range slices.Concat(command.Args, command.Env) {
		name, _, isVariable := strings.Cut(added, "=")
		if (isVariable || strings.HasPrefix(name, "--")) && !slices.Contains(b.env.Config.Command, added) {
			b.extras.names = append(b.extras.names, name)
		}
	}
	b.extras.onTrial.Store(!b.extras.refused && sumOf(command) != sumOf(withoutSaving))
	return command
}

// cannotSaveNotes hold a backend's setup while that is known not to save, so that its model is loaded twice only once.
func (b *Backend) cannotSaveNotes() cache.Notes { return b.env.Store.History().Notes("cannot-save") }

func (b *Backend) setup() string { return fmt.Sprint(b.commandSum(), b.env.Config.SlotDir) }

// judgeExtras follows a successful check. It fails if the engine is to be replaced before it gets a request.
func (b *Backend) judgeExtras() error {
	launcher, ok := b.launcher()
	if !ok || !b.env.Persist {
		return nil
	}
	status, _ := b.Status()
	notes, why, onTrial := b.cannotSaveNotes(), b.Adapter().WhyNotSaving(), b.extras.onTrial.Swap(false)
	switch isLauncher := status.Engine.Kind == launcher.Kind; {
	case isLauncher && why == "":
		b.extras.cannotSave.Store(false)
		if len(notes.Note(b.Name())) > 0 {
			notes.SetNote(b.Name(), nil)
		}
	case onTrial:
		b.extras.cannotSave.Store(true)
		notes.SetNote(b.Name(), []byte(b.setup()))
		if isLauncher { // most engines of other kinds ignore the extras, and are slow to start
			b.env.Log.Warn("starting the engine again with its own cache, because it cannot save", "cause", why)
			b.extras.failed.Store(true)
			return errCannotSave
		}
	}
	return nil
}

// triesFewerExtras reports whether a start that never came up is to be repeated at once.
func (b *Backend) triesFewerExtras(cause error) bool {
	if errors.Is(cause, errCannotSave) {
		return true
	}
	b.extras.refused = slices.ContainsFunc(b.extras.names, func(name string) bool { return strings.Contains(cause.Error(), name) })
	if b.extras.refused {
		b.env.Log.Warn("starting the engine's command as it is, because it refused what rekindle added", "cause", cause)
	}
	return b.extras.refused
}
