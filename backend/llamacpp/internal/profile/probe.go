package profile

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"

	"github.com/tidwall/gjson"

	"rekindle/backend"
	"rekindle/backend/llamacpp/internal/client"
	"rekindle/backend/llamacpp/internal/digest"
	"rekindle/backend/llamacpp/internal/handover"
	"rekindle/backend/llamacpp/internal/settings"
	"rekindle/cache"
)

// ProbeText is what the probe computes.
const ProbeText = "Seven ferries left Åland at 04:15; x = f(y) said the log, 雨 or not, and nobody asked why."

// Larger batches go to a threaded BLAS, whose sums depend on the thread count.
const probeTokens = 24

// Engine is what a probe works with.
type Engine struct {
	Server   client.Server
	Props    client.Props
	Adapters string // the engine's list of LoRA adapters
	Settings settings.Settings
	WorkDir  string // the engine's
	Store    cache.KV
	Folder   *handover.Folder
}

// Problem is why slots cannot be saved.
type Problem struct {
	Cause   error
	Passing bool // it may go by itself, as a full disk does
	NoText  bool // the engine generates no text, so it keeps no KV either
}

// Probe fills in what the engine shows of p. It costs a few tokens in one slot. It fails only if the engine does not answer.
func (e Engine) Probe(ctx context.Context, p *Profile, trySaving bool) (problem Problem, err error) {
	parts := []string{"llamacpp", e.filesDigest(ctx)}
	tokens, err := e.Server.Tokenize(ctx, ProbeText, true)
	var reply gjson.Result
	if err == nil {
		tokens = tokens[:min(len(tokens), probeTokens)]
		reply, err = e.Server.Predict(ctx, client.AnySlot, tokens, false)
	}
	switch {
	case client.Refused(err): // an embedding model, say
		problem = Problem{Cause: fmt.Errorf("the engine does not generate text: %w", err), NoText: true}
	case err != nil:
		return Problem{}, err
	case trySaving:
		state, err := e.probeSlot(ctx, p, int(reply.Get("id_slot").Int()), tokens)
		if p.Saves = err == nil; err != nil {
			problem = e.explain(err)
		}
		parts = append(parts, state)
	}
	p.setFingerprint(e.Store, append(parts, reply.Get("completion_probabilities").Raw), e.Settings)
	return problem, nil
}

func (p *Profile) setFingerprint(store cache.KV, probed []string, s settings.Settings) {
	plain := digest.Of(probed...)
	if s.Unreadable != nil { // it is then good for this start of the engine alone
		plain = digest.Of(plain, p.Run)
	}
	if p.Fingerprint = plain; len(s.AtLength) > 0 {
		p.Fingerprint = digest.Of(append([]string{plain}, s.AtLength...)...)
		p.Earlier = p.earlier(store, plain, s.AtLength)
	}
}

// probeSlot saves the probe's slot, learns the structure from it, and returns its part of the fingerprint.
func (e Engine) probeSlot(ctx context.Context, p *Profile, slot int, tokens []int32) (string, error) {
	ctx, cancel := client.Detached(ctx)
	defer cancel()
	c, err := e.Folder.Save(ctx, &handover.Saving{Slot: slot})
	if err != nil {
		return "", err
	}
	defer c.Release()
	if !slices.Equal(c.Tokens, tokens) {
		return "", errors.New("another client took the probe's slot")
	}
	if other := (slot + 1) % max(e.Props.Slots, 1); other != slot {
		if _, err := e.Server.Predict(ctx, other, tokens[:1], false); err != nil {
			return "", err
		}
		if _, err := e.Server.Erase(ctx, other); err != nil {
			return "", err
		}
	}
	erased, err := e.Server.Erase(ctx, slot)
	if err != nil {
		return "", err
	}
	if p.Structure, err = e.learnStructure(ctx, slot, c); err != nil {
		return "", err
	}
	p.ClearsIdle, p.Sizes = erased == 0, c.Sizes(p.Rows)
	return c.Probed()
}

// explain names the fix for a failure of the probe's save.
func (e Engine) explain(err error) Problem {
	status, ok := errors.AsType[*backend.StatusError](err)
	switch {
	case ok && strings.Contains(status.Message, "multimodal"):
		return Problem{Cause: errors.New("this llama-server cannot save slots with a vision projector loaded; start it with --no-mmproj, or upgrade it")}
	case ok && status.Status == http.StatusNotImplemented:
		return Problem{Cause: fmt.Errorf("start llama-server with --slot-save-path %s", e.Folder.Dir)}
	}
	cause := fmt.Errorf("%w; slot_dir must be llama-server's --slot-save-path, writable by both, with room for one prompt's KV", err)
	e.Store.Failed("probe the engine", cause)
	return Problem{Cause: cause, Passing: true}
}
