package llamacpp

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/tidwall/gjson"

	"rekindle/backend"
	"rekindle/backend/llamacpp/internal/client"
	"rekindle/backend/llamacpp/internal/handover"
	"rekindle/backend/llamacpp/internal/placement"
	"rekindle/backend/llamacpp/internal/profile"
	"rekindle/backend/llamacpp/internal/slotfile"
	"rekindle/cache"
)

func (a *adapter) Check(ctx context.Context) (report []string, err error) {
	if _, err := a.identify(ctx); err != nil {
		return nil, fmt.Errorf("%w; check the backend's api_key, and that it is a llama-server", err)
	}
	m := a.model("")
	if a.isRouter.Load() {
		models, err := a.env.Client.Get(ctx, "/v1/models")
		if err != nil {
			return nil, err
		}
		m = a.model(gjson.GetBytes(models, `[data.#(status.value=="loaded").id,data.0.id].0`).Str)
		_, release, err := m.useLoaded(ctx)
		if err != nil {
			return nil, err
		}
		defer release()
	}
	r, err := m.current(ctx, nil)
	switch {
	case err != nil:
		return nil, err
	case r.whyNotSaving.Cause != nil:
		return nil, r.whyNotSaving.Cause
	case !r.storing:
		return []string{"persist is off: requests are timed and classified only"}, nil
	}
	err = r.withSavedSlots(ctx, func(state placement.State) (err error) {
		if len(state.Idle()) == 0 {
			return errors.New("every slot is busy; try again when one is free")
		}
		ctx, cancel := client.Detached(ctx)
		defer cancel()
		report, err = r.roundTrip(ctx, state.Spare())
		return err
	})
	return report, err
}

// roundTrip takes a prompt through a throwaway store and back, and compares the prediction with a memory hit's.
func (r *run) roundTrip(ctx context.Context, at int) ([]string, error) {
	const checkTokens = 200
	tokens, err := r.server.Tokenize(ctx, strings.Repeat(profile.ProbeText+" ", 16), true)
	if err != nil {
		return nil, err
	}
	tokens = tokens[:min(len(tokens), checkTokens, r.props.Context-2)]
	prefix := tokens[:len(tokens)-1]
	predict := func(tokens []int32, reuse bool) (reply gjson.Result, err error) {
		err = r.runAside(ctx, at, func(ctx context.Context) (err error) {
			reply, err = r.server.Predict(ctx, at, tokens, reuse)
			return err
		})
		return reply, err
	}
	r.ramCacheUsed = r.ramCacheUsed || r.engine.RAMCache && slices.ContainsFunc(r.slots, func(s slot) bool { return s.holding != nil || s.turn != nil })

	cold, err := predict(prefix, false)
	if err != nil {
		return nil, err
	}
	c, err := r.folder.Save(ctx, &handover.Saving{Slot: at, Bytes: r.copyBytes(len(prefix), 1)})
	if err != nil {
		return nil, err
	}
	defer c.Release()
	fromMemory, err := predict(tokens, true)
	if err != nil {
		return nil, err
	}
	forms := r.probed.SaveForms()
	f := forms[slices.IndexFunc(forms, func(f slotfile.Form) bool { return f.Fits(c.File) })] // the last fits any text
	c.Namespace, c.Parts = r.namespace(f, placement.Scope{}), c.Cut(f, len(c.Tokens), false)
	took, err := r.restoreThroughStore(ctx, at, c)
	if err != nil {
		return nil, err
	}
	fromStore, err := predict(tokens, true)
	if err != nil {
		return nil, err
	}
	if cached := int(fromStore.Get("timings.cache_n").Int()); cached != len(prefix) {
		return nil, fmt.Errorf("the engine reused %d of %d restored tokens", cached, len(prefix))
	}
	if fromStore.Get("content").Raw != fromMemory.Get("content").Raw {
		return nil, errors.New("restored KV predicts another token than the same KV in memory; set cache.persist = false and report this")
	}
	kept := "blocks"
	if f.Whole {
		kept = "whole snapshots"
	} else if f.Stateful {
		kept = "blocks and snapshots"
	}
	return []string{
		fmt.Sprintf("model %s, fingerprint %.12s, %d slots of %d tokens", r.props.Alias, r.identity.Fingerprint, len(r.slots), r.props.Context),
		fmt.Sprintf("saved and restored %d tokens (%s, kept as %s) with the same prediction", len(prefix), humanize.IBytes(uint64(c.Size)), kept),
		fmt.Sprintf("prefill took %.0f ms, the restore %.1f ms", cold.Get("timings.prompt_ms").Float(), took.Seconds()*1000),
		r.folder.Describe(),
	}, r.erase(ctx, at)
}

func (r *run) restoreThroughStore(ctx context.Context, at int, c *handover.Copy) (time.Duration, error) {
	dir, err := os.MkdirTemp("", "rekindle-doctor-")
	if err != nil {
		return 0, err
	}
	defer os.RemoveAll(dir)
	store, err := cache.Open(cache.Options{Dir: dir, MaxSize: 4*c.Size + 64<<20})
	if err != nil {
		return 0, err
	}
	defer store.Close()
	if err := errors.Join(c.Commit(ctx, store, handover.Hints{}), r.erase(ctx, at)); err != nil {
		return 0, err
	}
	started := time.Now()
	src := handover.Stored(store, c.Parts.Form, c.Namespace, c.Prompt)
	if src.Tokens != len(c.Tokens) {
		return 0, fmt.Errorf("the store kept %d of %d tokens", src.Tokens, len(c.Tokens))
	}
	file, err := r.build(ctx, src, false)
	if err != nil {
		return 0, err
	}
	defer file.Close()
	r.slots[at].used = started
	err = r.load(ctx, at, file, nil, newRequest(r, backend.Request{}, nil))
	return time.Since(started), err
}
