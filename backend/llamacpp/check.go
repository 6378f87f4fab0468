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

	"rekindle/cache"
)

func (a *adapter) Check(ctx context.Context) ([]string, error) {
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
		if _, err := m.server.props(ctx, true); err != nil {
			return nil, err
		}
	}
	r, err := m.current(ctx, nil)
	if err != nil {
		return nil, err
	}
	if r.problem != nil {
		return nil, r.problem
	}
	if !r.storing {
		return []string{"persist is off: requests are timed and classified only"}, nil
	}
	var report []string
	err = r.withSavedSlots(ctx, func() (err error) {
		report, err = r.roundTrip(ctx)
		return err
	})
	return report, err
}

// roundTrip takes a prompt through a throwaway store and back, and compares the prediction with a memory hit's.
func (r *run) roundTrip(ctx context.Context) ([]string, error) {
	const checkTokens = 200
	if len(r.idleSlots()) == 0 {
		return nil, errors.New("every slot is busy; try again when one is free")
	}
	at := r.spareSlot()
	tokens, err := r.server.tokenize(ctx, strings.Repeat(probeText+" ", 16), true)
	if err != nil {
		return nil, err
	}
	tokens = tokens[:min(len(tokens), checkTokens, r.props.context-2)]
	prefix := tokens[:len(tokens)-1]
	predict := func(tokens []int32, reuse bool) (gjson.Result, error) {
		r.slots[at].held, r.slots[at].used = nil, r.attached
		reply, err := r.server.prefill(ctx, at, tokens, reuse)
		return reply, errors.Join(err, r.ownTask(ctx, at))
	}

	cold, err := predict(prefix, false)
	if err != nil {
		return nil, err
	}
	h, err := r.copyTokens(ctx, at, len(prefix))
	if err != nil {
		return nil, err
	}
	defer h.close()
	fromMemory, err := predict(tokens, true)
	if err != nil {
		return nil, err
	}
	f := r.saveForms[slices.IndexFunc(r.saveForms, func(f form) bool { return f.fits(h.slotFile) })] // the last fits any text
	h.storeAs(f, cache.Chain{Namespace: r.namespace(f, scope{}), Tokens: h.tokens}, false)
	took, err := r.restoreThroughStore(ctx, at, h)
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
	if f.whole {
		kept = "whole snapshots"
	} else if f.stateful {
		kept = "blocks and snapshots"
	}
	return []string{
		fmt.Sprintf("model %s, fingerprint %.12s, %d slots of %d tokens", r.props.alias, r.identity.Fingerprint, len(r.slots), r.props.context),
		fmt.Sprintf("saved and restored %d tokens (%s, kept as %s) with the same prediction", len(prefix), humanize.IBytes(uint64(h.size)), kept),
		fmt.Sprintf("prefill took %.0f ms, the restore %.1f ms", cold.Get("timings.prompt_ms").Float(), took.Seconds()*1000),
		r.describeTransfers(),
	}, nil
}

func (r *run) restoreThroughStore(ctx context.Context, at int, h *handover) (time.Duration, error) {
	dir, err := os.MkdirTemp("", "rekindle-doctor-")
	if err != nil {
		return 0, err
	}
	defer os.RemoveAll(dir)
	store, err := cache.Open(cache.Options{Dir: dir, MaxSize: 4*h.size + 64<<20})
	if err != nil {
		return 0, err
	}
	defer store.Close()
	if err := h.commit(ctx, store, saveHints{}); err != nil {
		return 0, err
	}
	if _, err := r.erase(ctx, at); err != nil {
		return 0, err
	}
	started := time.Now()
	src := storedSource(store, h.form, h.chain.Namespace, h.prompt)
	if src.tokens != len(h.tokens) {
		return 0, fmt.Errorf("the store kept %d of %d tokens", src.tokens, len(h.tokens))
	}
	err = r.restore(ctx, at, src, &request{}, &holding{tokens: h.tokens})
	return time.Since(started), err
}
