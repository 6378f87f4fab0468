package openai

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/http"
	"strings"

	"github.com/tidwall/gjson"

	"rekindle/backend"
)

// The ways in which a server that answers fails the proof.
var (
	errSaltIsOff   = errors.New("send_salt is off")
	errSaltIgnored = errors.New("it reuses a prompt under another cache_salt")
	errNoSign      = errors.New("it shows no cached tokens, and does not read cache_salt")
)

// isPassing reports whether a proof failed only because the server was down or busy.
func isPassing(err error) bool {
	if refusal, answered := errors.AsType[*backend.StatusError](err); answered {
		return refusal.Status == http.StatusTooManyRequests || refusal.Status >= http.StatusBadGateway
	}
	return !errors.Is(err, errSaltIsOff) && !errors.Is(err, errSaltIgnored) && !errors.Is(err, errNoSign)
}

func isNotFound(err error) bool {
	refusal, answered := errors.AsType[*backend.StatusError](err)
	return answered && refusal.Status == http.StatusNotFound
}

const messagesRoute, responsesRoute = "/v1/messages", "/v1/responses"

// probeRoutes are tried in turn, since a model may have no chat template, or generate nothing.
var probeRoutes = []string{"/v1/chat/completions", "/v1/completions", "/v1/embeddings"}

// prober sends made-up prompts to one route.
type prober struct {
	client      *backend.Client
	model, path string
}

// prove returns nil if cache_salt divides the model's prompt cache on a route or, given none, on the first of probeRoutes that works.
func prove(ctx context.Context, client *backend.Client, model, route string) error {
	if route != "" {
		return prober{client, model, route}.prove(ctx)
	}
	var first error
	for _, path := range probeRoutes {
		err := prober{client, model, path}.prove(ctx)
		if _, refused := errors.AsType[*backend.StatusError](err); !refused || isPassing(err) {
			return err
		}
		if first == nil {
			first = err
		}
	}
	return first
}

func (p prober) prove(ctx context.Context) error {
	// Some servers cache nothing of a short prompt, and some have no room for a long one.
	const shortWords, longWords = 200, 2200
	err := p.byCounts(ctx, shortWords)
	if errors.Is(err, errNoHit) {
		if err = p.byCounts(ctx, longWords); err != nil && !errors.Is(err, errSaltIgnored) && (errors.Is(err, errNoHit) || !isPassing(err)) {
			err = errNoSign
		}
	}
	if !errors.Is(err, errNoSign) {
		return err
	}
	// vLLM gives no counts by default. A server that took a salt, and refuses a malformed one by name, reads the field.
	_, err = p.cachedTokens(ctx, "a", []int{0})
	refusal, refused := errors.AsType[*backend.StatusError](err)
	switch {
	case err != nil && isPassing(err):
		return err
	case refused && strings.Contains(refusal.Message, "cache_salt"):
		return nil
	}
	return errNoSign
}

var errNoHit = errors.New("a repeated prompt was computed again")

// byCounts sends a new prompt twice under one salt, which must hit, and then under others, which must not.
func (p prober) byCounts(ctx context.Context, words int) error {
	// One miss could come from a load balancer that chose another replica.
	const otherSalts = 3
	prompt, salt := rand.Text()+strings.Repeat(" the", words), rand.Text()
	if _, err := p.cachedTokens(ctx, prompt, salt); err != nil {
		return err
	}
	again, err := p.cachedTokens(ctx, prompt, salt)
	switch {
	case err != nil:
		return err
	case again < 0:
		return errNoSign
	case again == 0:
		return errNoHit
	}
	for range otherSalts {
		cached, err := p.cachedTokens(ctx, prompt, rand.Text())
		if err != nil {
			return err
		}
		if cached > 0 {
			return errSaltIgnored
		}
	}
	return nil
}

// cachedTokens is -1 if the server does not say.
func (p prober) cachedTokens(ctx context.Context, prompt string, salt any) (int, error) {
	body := map[string]any{"model": p.model, "cache_salt": salt}
	switch p.path {
	case probeRoutes[0], messagesRoute:
		body["messages"], body["max_tokens"] = []map[string]string{{"role": "user", "content": prompt}}, 1
	case probeRoutes[1]:
		body["prompt"], body["max_tokens"] = prompt, 1
	case responsesRoute:
		body["input"], body["max_output_tokens"], body["store"] = prompt, 16, false // the API allows no fewer
	default:
		body["input"] = prompt
	}
	reply, err := p.client.Post(ctx, p.path, body)
	if err != nil {
		return 0, fmt.Errorf("a test request failed: %w", err)
	}
	for _, count := range gjson.GetManyBytes(reply, "usage.prompt_tokens_details.cached_tokens", "timings.cache_n",
		"usage.cache_read_input_tokens", "usage.input_tokens_details.cached_tokens") {
		if count.Type == gjson.Number {
			return int(count.Int()), nil
		}
	}
	return -1, nil
}
