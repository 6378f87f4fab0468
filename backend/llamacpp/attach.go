package llamacpp

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"rekindle/backend"
	"rekindle/backend/llamacpp/internal/settings"
	"rekindle/backend/process"
)

// errRunEnded means that the engine restarted, slept or changed its adapters.
var errRunEnded = errors.New("the engine's run has ended")

const profileFormat = 1

// profile is what is known of a run. It is kept in the store, so that a proxy
// that restarts alone need not disturb the engine with another probe.
type profile struct {
	Format      int    // of this record; profileFormat
	Boot        string // digest of all that tells this start from another
	Run         string
	Fingerprint string
	Earlier     string // the fingerprint under which an earlier release stored this set-up's KV, if that differs
	Saves       bool   // slots can be saved
	ClearsIdle  bool   // a task on one slot moves the idle ones to the engine's RAM cache
	structure
	Sizes slotSizes // unknown to the first release

	Scope   *scope // of the first request
	Mixed   bool   // a request of another scope has come since
	OffDisk bool   // some request asked to stay off the disk
}

func (m *model) attach(ctx context.Context) (_ *run, err error) {
	r := &run{
		env: m.env, server: m.server, workers: &m.workers, attached: time.Now(),
		slotFreed: make(chan struct{}, 1), saveWanted: make(chan struct{}, 1),
	}
	if r.props, err = r.server.props(ctx, false); err != nil {
		return nil, err
	}
	if r.adapters, err = r.loraAdapters(ctx); err != nil {
		return nil, err
	}
	r.process, r.local = process.Listener(ctx, m.env.Client.Base())
	r.flags = r.process
	if m.server.model != "" {
		r.flags.Args = nil
		for _, arg := range m.router.entry(m.server.model).Get("status.args").Array() {
			r.flags.Args = append(r.flags.Args, arg.Str)
		}
	}
	r.settings = settings.Read(r.flags)
	r.slotDir, r.problem = r.findSlotDir()
	states := slices.Repeat([]slotState{{task: noTask}}, max(r.props.slots, 1))
	if r.props.hasSlots {
		if states, err = r.server.slots(ctx); err != nil {
			return nil, err
		}
	} else {
		r.problem = errors.New("llama-server runs with --no-slots; start it without")
	}
	r.fresh = r.props.hasSlots && !slices.ContainsFunc(states, func(s slotState) bool { return s.task != noTask })
	r.slots = make([]slot, len(states))
	r.life, r.end = context.WithCancel(m.life)
	if err := r.learnProfile(ctx, states); err != nil {
		r.end()
		return nil, err
	}
	r.identity = backend.Identity{Run: r.profile.Run, Fingerprint: r.profile.Fingerprint}
	r.fingerprints = slices.Compact([]string{r.profile.Fingerprint, cmp.Or(r.profile.Earlier, r.profile.Fingerprint)})
	runID := r.profile.Run
	if m.server.model != "" {
		runID = "router" // its models have runs of their own, and stand side by side
	}
	m.env.Store.NoteModel(m.env.Config.Name(), runID, r.props.alias, r.fingerprints)
	r.storing = m.env.Persist && r.profile.Saves
	r.saveForms, r.restoreForms = r.profile.forms()
	r.ram = newRAMCache(r)
	if m.env.Persist && r.problem != nil {
		m.env.Log.Warn("KV is not being saved", "cause", r.problem)
	}
	return r, nil
}

func (r *run) learnProfile(ctx context.Context, states []slotState) error {
	boot := digest(r.props.boot, fmt.Sprint(r.process.PID), r.adapters)
	var known profile
	_ = json.Unmarshal(r.env.Store.History().Note(r.noteKey("profile")), &known) // none is the zero profile
	if known.Format == profileFormat && known.Boot == boot && !r.fresh && (known.Saves || !r.canTrySaving()) {
		r.profile = known
		r.profile.Saves = known.Saves && r.canTrySaving()
		r.projector = r.projectorDigest(ctx)
		r.adoptSlots(ctx, states)
		return nil
	}
	r.profile = profile{Format: profileFormat, Boot: boot, Run: rand.Text()}
	// An engine that has slept comes back fresh, and only a boot id tells that from a restart.
	if known.Boot == boot && (!r.fresh || r.props.marked || r.local) {
		r.profile.Run = known.Run
	}
	switch {
	case r.fresh:
	case known.Boot == boot:
		r.profile.Scope, r.profile.Mixed, r.profile.OffDisk = known.Scope, known.Mixed, known.OffDisk
	default:
		// Whatever is in its memory came from outside, or from a proxy whose notes are lost.
		// With adapters, it may have been computed at other scales.
		r.profile.Scope, r.profile.Mixed = &scope{}, r.adapters != ""
	}
	defer r.expectRestore(known)()
	if err := r.probe(ctx); err != nil {
		return err
	}
	r.projector = r.projectorDigest(ctx)
	r.keepProfile()
	return nil
}

func (r *run) canTrySaving() bool { return r.env.Persist && r.problem == nil }

func (r *run) noteKey(subject string) string {
	return "llamacpp/" + subject + "/" + r.env.Client.Base() + "/" + r.server.model
}

func (r *run) keepProfile() {
	encoded, _ := json.Marshal(r.profile) // plain data
	r.env.Store.History().SetNote(r.noteKey("profile"), encoded)
}

// adoptSlots learns what the slots of an engine that outlived the proxy hold.
func (r *run) adoptSlots(ctx context.Context, states []slotState) {
	p := r.profile
	for i, state := range states {
		r.slots[i].slotState = state
		if !p.Saves || p.Mixed || p.OffDisk || p.Scope == nil || state.busy || state.task == noTask {
			continue
		}
		if h, err := r.copySlot(ctx, i); err == nil {
			held := r.copiedHolding(&request{scope: *p.Scope}, h.slotFile)
			held.adopted, held.shortest = true, len(h.tokens)
			r.slots[i].held = held
			h.close()
		}
	}
}

// findSlotDir takes the config's word, or else reads the engine's command line.
func (r *run) findSlotDir() (string, error) {
	dir := r.env.Config.SlotDir
	if dir == "" {
		flag, found := r.settings.Option("LLAMA_ARG_SLOT_SAVE_PATH", "--slot-save-path")
		if !found && r.env.Started {
			flag = DefaultSlotDir(r.env.Config, r.env.Store.Dir())
		} else if !found {
			return "", errors.New("start llama-server with --slot-save-path DIR, and set the backend's slot_dir to that directory")
		}
		dir = r.enginePath(flag)
	}
	// Hand-over files that a killed proxy left behind.
	entries, _ := os.ReadDir(dir) // the probe reports a directory that cannot be used
	for _, entry := range entries {
		if strings.HasPrefix(entry.Name(), r.filePrefix()) {
			_ = os.Remove(filepath.Join(dir, entry.Name()))
		}
	}
	return dir, nil
}

func (r *run) enginePath(path string) string {
	if filepath.IsAbs(path) {
		return path
	}
	return filepath.Join(r.process.Dir, path)
}

// verify ends the run unless the engine is still the one that was attached.
func (r *run) verify(ctx context.Context) error {
	now, err := r.server.props(ctx, false)
	if err != nil {
		return r.endIfUnloaded(err)
	}
	same := now.boot == r.props.boot && (r.props.marked || !r.local || r.process.Running())
	if same && r.adapters != "" {
		adapters, err := r.loraAdapters(ctx)
		if err != nil {
			return err
		}
		same = adapters == r.adapters
	}
	if !same {
		r.end()
		return errRunEnded
	}
	return nil
}

// endIfUnloaded turns a router's "model is not loaded" into the end of the run.
func (r *run) endIfUnloaded(err error) error {
	if r.server.model != "" && refused(err) {
		r.end()
		return errRunEnded
	}
	return err
}

// worthRetrying reports whether saving failed for a reason that may have passed, such as a full disk.
func (r *run) worthRetrying() bool {
	return r.passingProblem && time.Since(r.attached) > time.Minute
}

// explainSaveFailure names the fix for a failure of the probe's save.
func (r *run) explainSaveFailure(err error) {
	status, ok := errors.AsType[*backend.StatusError](err)
	switch {
	case ok && strings.Contains(status.Message, "multimodal"):
		r.problem = errors.New("this llama-server cannot save slots with a vision projector loaded; start it with --no-mmproj, or upgrade it")
	case ok && status.Status == http.StatusNotImplemented:
		r.problem = fmt.Errorf("start llama-server with --slot-save-path %s", r.slotDir)
	default:
		r.problem = fmt.Errorf("%w; slot_dir must be llama-server's --slot-save-path, writable by both, with room for one prompt's KV", err)
		r.passingProblem = true
		r.env.Store.Failed("probe the engine", r.problem)
	}
}
