package llamacpp

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"math"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/semaphore"

	"rekindle/backend"
	"rekindle/backend/llamacpp/internal/client"
	"rekindle/backend/llamacpp/internal/digest"
	"rekindle/backend/llamacpp/internal/handover"
	"rekindle/backend/llamacpp/internal/placement"
	"rekindle/backend/llamacpp/internal/profile"
	"rekindle/backend/llamacpp/internal/prompt"
	"rekindle/backend/llamacpp/internal/settings"
	"rekindle/backend/process"
	"rekindle/cache"
)

// attach gets to know a run of the engine.
func (m *model) attach(ctx context.Context) (_ *run, err error) {
	r := &run{model: m, server: m.server, store: m.env.Store, attached: time.Now(), gate: semaphore.NewWeighted(1)}
	r.life, r.end = context.WithCancel(m.life)
	defer func() {
		if err != nil {
			r.end()
		}
	}()
	if r.props, err = r.server.Props(ctx); err != nil {
		return nil, err
	}
	if r.adapters, err = r.server.LoRAAdapters(ctx); err != nil {
		return nil, err
	}
	r.process, r.local = process.Listener(ctx, m.env.Client.Base())
	r.settings = settings.Read(m.flagsOf(r.process))
	r.openFolder()
	if err := r.readSlots(ctx); err != nil {
		return nil, err
	}
	r.fresh = r.props.HasSlots && !slices.ContainsFunc(r.slots, func(s slot) bool { return s.Task != client.NoTask })

	prober := profile.Engine{
		Server: r.server, Props: r.props, Adapters: r.adapters, Settings: r.settings, Store: r.store, Folder: r.folder,
		Process: r.loader(ctx), IsServer: isServer(m.flagsOf(r.process), r.settings),
	}
	outlived, err := r.learnProfile(ctx, prober)
	if err != nil {
		return nil, err
	}
	r.probed, r.storing = r.profile, m.env.Persist && r.profile.Saves
	r.identity = backend.Identity{Run: r.profile.Run, Fingerprint: r.profile.Fingerprint}
	r.engine = r.describeEngine()
	r.reader = &prompt.Reader{
		Server: r.server, Props: r.props, Store: r.store, Fingerprint: r.profile.Fingerprint,
		Projector: prober.ProjectorDigest(ctx, r.profile.Run), Batch: r.settings.Batch,
	}
	if !r.fresh {
		r.takeOverSlots(ctx, outlived)
	}
	if m.env.Persist && r.whyNotSaving.Cause != nil {
		m.env.Log.Warn("KV is not being saved", "cause", r.whyNotSaving.Cause)
	}
	return r, nil
}

// noteModel tells the store which model the run has, and learns where its KV is.
func (r *run) noteModel(model cache.Model) {
	runID := r.profile.Run
	if r.server.Model != "" {
		runID = "router" // its models have runs of their own, and stand side by side
	}
	r.profile.SetModel(r.store.NoteModel(r.model.env.Config.Name(), runID, model))
}

// loader is the process that has loaded the model: a router's child, if that can be found.
func (r *run) loader(ctx context.Context) process.Info {
	if port, given := r.settings.Option("", "--port"); given && r.local && r.server.Model != "" {
		if child, found := process.Listener(ctx, "http://localhost:"+port); found {
			return child
		}
	}
	return r.process
}

// flagsOf gives a router's child its own command line, in the router's environment.
func (m *model) flagsOf(p process.Info) process.Info {
	if m.server.Model != "" {
		p.Args = nil
		for _, arg := range m.router.entry(m.server.Model).Get("status.args").Array() {
			p.Args = append(p.Args, arg.Str)
		}
	}
	return p
}

// openFolder takes the config's word for the slot folder, or else the engine's own settings.
func (r *run) openFolder() {
	env := r.model.env
	dir := cmp.Or(env.Config.SlotDir, r.settings.SlotDir)
	if dir == "" && env.Started {
		dir = DefaultSlotDir(env.Config, r.store.Dir())
	}
	r.folder = &handover.Folder{Dir: dir, Server: r.server, EnginePID: r.process.PID, Store: r.store, Log: env.Log, Life: r.life, Workers: &r.model.workers}
	r.folder.Tier.Limit = r.tierLimit()
	switch {
	case !r.props.HasSlots:
		r.whyNotSaving.Cause = errors.New("llama-server runs with --no-slots; start it without")
	case dir == "":
		r.whyNotSaving.Cause = errors.New("start llama-server with --slot-save-path DIR, and set the backend's slot_dir to that directory")
	default:
		r.folder.Clean()
	}
}

// tierLimit is the memory that the engine's RAM cache would have taken.
func (r *run) tierLimit() int64 {
	limit := r.settings.CacheRAM
	if limit == 0 && slices.Contains(r.process.Env, MemoryTierVariable+"=1") {
		limit = settings.Read(process.Info{}).CacheRAM
	}
	if limit < 0 {
		return math.MaxInt64
	}
	return limit
}

// learnProfile probes the engine, unless that has outlived a proxy which did.
func (r *run) learnProfile(ctx context.Context, prober profile.Engine) (outlived bool, err error) {
	m, boot := r.model, digest.Of(r.props.Boot, fmt.Sprint(r.process.PID), r.adapters)
	known, trySaving := profile.Load(r.store, m.name()), m.env.Persist && r.whyNotSaving.Cause == nil
	model, listed := r.store.Model(known.Fingerprint)
	model.Label = r.props.Alias // a replica may have another
	current := listed && model.Fingerprint() == known.Fingerprint && known.Format == profile.Format && known.Boot == boot
	if current && !r.fresh && known.Saves && trySaving {
		r.profile = known
		r.noteModel(model)
		return true, nil
	}
	r.profile = profile.Profile{Format: profile.Format, Boot: boot, Run: rand.Text()}
	// An engine that has slept comes back fresh, and only a boot id tells that from a restart.
	if known.Boot == boot && (!r.fresh || r.props.HasBootID || r.local) {
		r.profile.Run = known.Run
	}
	switch {
	case r.fresh:
	case current && !trySaving:
		r.profile = known
		r.profile.Saves = false
		r.noteModel(model)
		return true, nil
	case known.Boot == boot:
		r.profile.Scope, r.profile.MultiScope, r.profile.OffDisk = known.Scope, known.MultiScope, known.OffDisk
	default:
		// Whatever is in its memory came from outside, or from a proxy whose notes are lost.
		// With adapters, it may have been computed at other scales.
		r.profile.Scope, r.profile.MultiScope = &placement.Scope{}, r.adapters != ""
	}
	if tokens := r.latestPrompt(); tokens > 0 && r.fresh && trySaving {
		defer r.folder.ExpectRestore(int64(tokens) * known.Rows.TokenBytes())()
	}
	problem, err := prober.Probe(ctx, &r.profile, trySaving)
	if err != nil {
		return false, err
	}
	if problem.Cause != nil {
		r.whyNotSaving = problem
	}
	if r.settings.Unreadable != nil {
		m.env.Log.Warn("KV that is saved now will serve only this start of the engine", "cause", r.settings.Unreadable)
	}
	if err := errors.Join(r.readSlots(ctx), r.verify(ctx)); err != nil {
		return false, err
	}
	r.noteModel(r.profile.Model)
	r.profile.Keep(r.store, m.name())
	return false, nil
}

// readSlots begins the table of slots, with nothing known of their content.
func (r *run) readSlots(ctx context.Context) error {
	if !r.props.HasSlots {
		return nil
	}
	states, err := r.server.Slots(ctx)
	r.slots = make([]slot, len(states))
	for i, state := range states {
		r.slots[i].SlotState = state
	}
	return err
}

// isServer reports whether these are all of llama-server's settings. What listens
// at its address may only pass requests on, as a container's proxy does.
func isServer(p process.Info, s settings.Settings) bool {
	return s.Known && s.Unreadable == nil && strings.Contains(filepath.Base(p.Args[0]), "llama")
}

func (r *run) describeEngine() placement.Engine {
	p, s := r.profile, r.settings
	known := isServer(r.model.flagsOf(r.process), s)
	return placement.Engine{
		Context: r.props.Context, Batch: s.Batch, MicroBatch: s.MicroBatch,
		CanCopy: r.storing, SharedPool: len(r.slots) > 1 && (p.Rows == nil || p.Rows.Streams == 1),
		RAMCache: !known || s.CacheRAM != 0 || p.ClearsIdle,
		// Only a probe that saves shows whether the engine does it.
		ClearsIdle: p.ClearsIdle || !p.Saves && s.CacheRAM != 0 && len(r.slots) > 1,
		Similarity: s.Similarity, SimilarityKnown: known,
		Stateful: p.Saves && (p.Stateful || !p.Known), Sliding: p.Sliding, Window: p.Window, Checkpoints: p.Checkpoints,
	}
}

// takeOverSlots is for an engine that had run tasks before. If those were all one scope's, a copy shows what each slot holds.
func (r *run) takeOverSlots(ctx context.Context, outlived bool) {
	ctx, cancel := client.Detached(ctx)
	defer cancel()
	p := r.profile
	r.ramCacheUsed = r.engine.RAMCache
	for at := range r.slots {
		s := &r.slots[at]
		// A slot that has had no task may still have been prewarmed.
		if s.unknown = 1; s.Task != client.NoTask {
			s.forked = true
			s.unknown = r.lengthIn(s.SlotState)
		}
		if !outlived || !r.storing || p.MultiScope || p.OffDisk || p.Scope == nil || s.Busy || s.Task == client.NoTask {
			continue
		}
		c, err := r.folder.Save(ctx, &handover.Saving{Slot: at, Bytes: r.copyBytes(s.unknown, 0)})
		if err != nil {
			continue
		}
		c.KeyMedia(r.reader.Projector)
		h := r.copiedHolding(&placement.Holding{Scope: *p.Scope, Prompt: len(c.Tokens), Adopted: true}, c)
		h.Shortest = h.Length
		s.hold(h)
		c.Release()
	}
}

// worthRetrying reports whether saving failed for a reason that may have passed.
func (r *run) worthRetrying() bool {
	return r.whyNotSaving.Passing && time.Since(r.attached) > time.Minute
}
