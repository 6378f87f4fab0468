package plugin

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	mathrand "math/rand/v2"

	"github.com/tidwall/gjson"

	"rekindle/backend"
	"rekindle/cache"
)

const (
	checkTenant = cache.DoctorTenant
	checkWords  = 400
)

// Check computes a new prompt, and compares its reply from memory with its reply from the store.
func (a *adapter) Check(ctx context.Context) ([]string, error) {
	p, err := a.find(ctx)
	switch {
	case err != nil:
		return nil, err
	case p == nil:
		return nil, a.missingPlugin()
	case p.Declined != "":
		return nil, fmt.Errorf("nothing is saved for this model: %s", p.Declined)
	case !a.env.Persist:
		return []string{"the plugin is connected; cache.persist is off, so nothing is saved"}, nil
	}
	model, err := a.dialect.Model(ctx)
	if err != nil {
		return nil, err
	}
	var prompt []byte
	for range max(checkWords, p.Shortest) { // each word is a token or more
		prompt = append(prompt, ' ', 'a'+byte(mathrand.N(26)), 'a'+byte(mathrand.N(26)))
	}
	body := map[string]any{"model": model, "prompt": string(prompt), "max_tokens": 4, "temperature": 0}

	// A new salt for the engine's memory alone hides its copy, and costs nobody else theirs.
	var replies [3]checkReply
	first := rand.Text()
	for i, memorySalt := range []string{first, first, rand.Text()} {
		if replies[i], err = a.ask(ctx, body, memorySalt); err != nil {
			return nil, err
		}
	}
	memory, disk := replies[1], replies[2]
	switch {
	case disk.Restored == 0:
		return nil, errors.New("a saved prompt was not restored; see the engine's log, and check that cache.max_size holds a prompt's KV")
	case !disk.cached.Exists():
		return nil, errors.New("the engine restored a prompt but reports no cached tokens; add --enable-prompt-tokens-details")
	case disk.text != memory.text && memory.cached.Int() > 0 && !p.Lossy:
		return nil, errors.New("a restored prompt got another reply than from memory; if that repeats on an idle engine, set cache.persist = false")
	}
	return a.findings(disk, disk.text == memory.text), nil
}

func (a *adapter) findings(disk checkReply, same bool) []string {
	prefill, load := a.rates.PerSecond()
	reply, verdict := "the same reply", "loading wins"
	if !same {
		reply = "another reply"
	}
	if load > 0 && load <= prefill {
		verdict = "prefill wins, so stored prompts are recomputed"
	}
	return []string{
		fmt.Sprintf("saved and restored %d of %d tokens in %d ms, with %s", disk.Restored, disk.promptTokens, disk.Took.Milliseconds(), reply),
		fmt.Sprintf("load %.0f tokens/s, prefill %.0f tokens/s: %s", load, prefill, verdict),
	}
}

type checkReply struct {
	backend.Reuse
	text         string
	promptTokens int64
	cached       gjson.Result
}

// ask sends one completion, and waits for its save.
func (a *adapter) ask(ctx context.Context, body map[string]any, memorySalt string) (checkReply, error) {
	req := a.newRequest(cache.Namespace{Tenant: checkTenant})
	req.ticket.Salt, req.forced = memorySalt, true
	reply, reuse, err := a.exchange(ctx, req, "/v1/completions", body)
	if err == nil {
		err = a.AwaitSaves(ctx)
	}
	usage := gjson.GetBytes(reply, "usage")
	return checkReply{
		reuse, gjson.GetBytes(reply, "choices.0.text").String(),
		usage.Get("prompt_tokens").Int(), usage.Get("prompt_tokens_details.cached_tokens"),
	}, err
}
