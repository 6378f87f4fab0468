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
	"rekindle/backend/llamacpp/internal/slotfile"
	"rekindle/backend/process"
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
	Process  process.Info // the one that loaded the model; zero if it is not on this machine
	IsServer bool         // Settings are llama-server's own, and all of them
	Store    cache.KV
	Folder   *handover.Folder
}

// Problem is why slots cannot be saved.
type Problem struct {
	Cause   error
	Passing bool // it may go by itself, as a full disk does
	NoText  bool // the engine generates no text, so it keeps no KV either
}

// Probe fills in what the engine shows of p, for SetModel to complete. It costs a few tokens in one slot. It fails only if the engine does not answer.
func (e Engine) Probe(ctx context.Context, p *Profile, trySaving bool) (problem Problem, err error) {
	parts := []string{"llamacpp", e.filesDigest(ctx)}
	tokens, err := e.Server.Tokenize(ctx, ProbeText, true)
	var reply gjson.Result
	var slot *slotfile.File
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
		state := ""
		c, err := e.probeSlot(ctx, p, int(reply.Get("id_slot").Int()), tokens)
		if err == nil {
			defer c.Release()
			state, err = c.Probed()
		}
		if p.Saves = err == nil; p.Saves {
			slot = c.File
		} else {
			problem = e.explain(err)
		}
		parts = append(parts, state)
	}
	exact, earlier := e.exactFingerprints(p, append(parts, reply.Get("completion_probabilities").Raw))
	probed := p.Structure
	p.Model, p.Structure = e.identify(ctx, probed, slot)
	p.Model.Fingerprints = []string{exact}
	switch unaccounted := e.Settings.Unaccounted(); {
	case p.Model.Known:
		p.Model.Aliases = aliases(probed, p.Structure, exact, earlier)
	case e.IsServer && len(unaccounted) > 0: // such a setting may leave every bit of a short probe as it is
		p.Model.Fingerprints = []string{digest.Of(exact, fmt.Sprintf("%q", unaccounted))}
		p.Model.Aliases = aliases(probed, probed, exact, earlier)
	default:
		p.Model.Aliases = aliases(probed, probed, earlier)
	}
	return problem, nil
}

// exactFingerprints gives the one that changes with any bit of the probe, and the first release's if that is another.
func (e Engine) exactFingerprints(p *Profile, probed []string) (exact, earlier string) {
	plain, settings := digest.Of(probed...), e.Settings.AtLength
	if e.Settings.Unreadable != nil { // it is then good for this start of the engine alone
		plain = digest.Of(plain, p.Run)
	}
	if len(settings) == 0 {
		return plain, ""
	}
	exact = digest.Of(append([]string{plain}, settings...)...)
	return exact, withoutSettings(e.Store, exact, plain, p.Window, settings)
}

// probeSlot saves the probe's slot, and learns the structure from it. The caller releases the copy.
func (e Engine) probeSlot(ctx context.Context, p *Profile, slot int, tokens []int32) (*handover.Copy, error) {
	ctx, cancel := client.Detached(ctx)
	defer cancel()
	c, err := e.Folder.Save(ctx, &handover.Saving{Slot: slot})
	if err != nil {
		return nil, err
	}
	if err := e.study(ctx, p, slot, tokens, c); err != nil {
		c.Release()
		return nil, err
	}
	return c, nil
}

func (e Engine) study(ctx context.Context, p *Profile, slot int, tokens []int32, c *handover.Copy) error {
	if !slices.Equal(c.Tokens, tokens) {
		return errors.New("another client took the probe's slot")
	}
	if other := (slot + 1) % max(e.Props.Slots, 1); other != slot {
		if _, err := e.Server.Predict(ctx, other, tokens[:1], false); err != nil {
			return err
		}
		if _, err := e.Server.Erase(ctx, other); err != nil {
			return err
		}
	}
	erased, err := e.Server.Erase(ctx, slot)
	if err != nil {
		return err
	}
	if p.Structure, err = e.learnStructure(ctx, slot, c); err != nil {
		return err
	}
	p.ClearsIdle, p.Sizes = erased == 0, c.Sizes(p.Rows)
	return nil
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
