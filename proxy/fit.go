package proxy

import (
	"context"
	"errors"
	"net/http"
	"regexp"
	"slices"

	"rekindle/backend"
	"rekindle/internal/translate"
	"rekindle/proxy/internal/pool"
	"rekindle/proxy/internal/recent"
	"rekindle/proxy/wire"
)

// This file fits a translated chat to what the engine and its chat template take.
//
// That is learned from tiny probes of rekindle's own, and never from the words of an error or from a client's
// prompt, so that one client's bad request cannot change what the next is given.

// errNeedsOwnRoute is a request that chat cannot express, for an engine whose own route may.
var errNeedsOwnRoute = errors.New("the request needs the engine's own route")

// refusedMessage names an attachment that a client was told the model cannot be given, or the message that held it.
type refusedMessage struct {
	tenant string
	digest uint64
}

// fitter translates one request, as often as it takes.
type fitter struct {
	refused      *recent.Map[refusedMessage, bool] // nil unless it is a client's turn
	noOwnRoute   bool                              // it was tried, and the engine lacks it
	noReplyLimit bool                              // the client's is above the engine's
	lacks        map[translate.Feature]bool        // what this request has found out, which only grows

	// Of the latest translation.
	on   *pool.Replica
	like backend.Request // has the model, the headers and the tenant for probes
	chat *translate.Chat
}

// toChat makes req a chat request, or says in the API's own terms why it cannot.
func (f *fitter) toChat(ctx context.Context, on *pool.Replica, api *wire.Format, req *backend.Request, stored translate.Stored) error {
	body := req.Body
	asChat(req)
	f.on, f.like = on, backend.Request{Path: req.Path, Model: req.Model, Header: req.Header.Clone(), Tenant: req.Tenant}
	options := f.options()
	for {
		var err error
		if api == wire.Messages {
			f.chat, err = translate.Messages(body, options)
		} else {
			f.chat, err = translate.Responses(body, options, stored)
		}
		field, refused := errors.AsType[*translate.FieldError](err)
		if refused && options.OwnRoute && !field.InConversation() {
			return errNeedsOwnRoute
		}
		if refused && f.refused != nil {
			for _, digest := range field.Digests {
				f.refused.Put(refusedMessage{req.Tenant, digest}, true)
			}
		}
		if err != nil {
			return badRequest(err)
		}
		// No refusal would show a silent feature. An unknown server is not probed unasked, since it may charge for that.
		if !options.Counted || !f.probeEach(ctx, translate.Feature.Silent, false) {
			req.Body, f.chat.Body = f.chat.Body, nil
			return nil
		}
	}
}

func (f *fitter) options() translate.Options {
	t := f.on.Status().Engine.Translation
	chosen := t.Always || t.ByDefault
	var refused func(uint64) bool
	if f.refused != nil {
		refused = func(digest uint64) bool { return f.refused.Get(refusedMessage{f.like.Tenant, digest}) }
	}
	return translate.Options{
		Extensions: chosen, Counted: chosen, SkipHostedTools: t.Always, OwnRoute: f.on.KeepsOwnRoutes() && !f.noOwnRoute,
		ThinkingBudget: t.ThinkingBudget, NoNamedTool: t.NoNamedTool, NoReplyLimit: f.noReplyLimit, Refused: refused,
		Lacks: func(feature translate.Feature) bool {
			return f.lacks[feature] || !feature.OneImage() && f.on.Verdict(f.like.Model, feature) == pool.Lacked
		},
	}
}

// asChat points a request at the chat route. Anthropic's clients send their key where a chat server does not look.
func asChat(req *backend.Request) {
	req.Path = wire.Chat.Path
	req.Header.Set("Content-Type", "application/json")
	if key := req.Header.Get("X-Api-Key"); key != "" && req.Header.Get("Authorization") == "" {
		req.Header.Set("Authorization", "Bearer "+key)
	}
}

// isRefusal reports whether a status can mean that a chat has a form that is not taken. Engines give a template's error as 400, 404 or 500.
func isRefusal(status int) bool {
	return slices.Contains([]int{
		http.StatusBadRequest, http.StatusNotFound, http.StatusUnsupportedMediaType, http.StatusUnprocessableEntity,
		http.StatusInternalServerError, http.StatusNotImplemented,
	}, status)
}

var (
	aboutImages  = regexp.MustCompile(`(?i)image`)
	limitTooHigh = regexp.MustCompile(`max_(completion_)?tokens\S* (cannot be greater than|exceeds server limit|is too large)`)
)

// refit reports whether a chat that the engine refused is worth translating again. The caller must have given its place in the engine up.
func (f *fitter) refit(ctx context.Context, status int, body []byte) bool {
	// Claude Code allows every reply 32,000 tokens or more, which vLLM refuses if its context is smaller.
	if status == http.StatusBadRequest && !f.noReplyLimit && limitTooHigh.Match(body) {
		f.noReplyLimit = true
		return true
	}
	if !isRefusal(status) || wire.SaysTooLong(status, body) {
		return false
	}
	general := func(feature translate.Feature) bool { return !feature.OneImage() }
	if f.probeEach(ctx, general, true) || f.probeEach(ctx, translate.Feature.OneImage, true) {
		return true
	}
	// Each image is fine by itself, so they are too many. The older half goes.
	images := slices.DeleteFunc(slices.Clone(f.chat.Uses), general)
	if len(images) < 2 || !aboutImages.MatchString(translate.EngineMessage(body)) {
		return false
	}
	for _, image := range images[:len(images)/2] {
		f.noteLack(image)
	}
	return true
}

func (f *fitter) noteLack(feature translate.Feature) {
	if f.lacks == nil {
		f.lacks = map[translate.Feature]bool{}
	}
	f.lacks[feature] = true
}

// probeEach reports whether the engine lacks any of the chosen features that the chat uses. Unless the chat has
// been refused, a probe may cost the engine a completion only if it is about images, which must not vanish unnoticed.
func (f *fitter) probeEach(ctx context.Context, chosen func(translate.Feature) bool, refused bool) (found bool) {
	for _, feature := range f.chat.Uses {
		if !chosen(feature) {
			continue
		}
		verdict, mayComplete := f.on.Verdict(f.like.Model, feature), refused || feature.OfImages()
		if verdict == pool.Unprobed || verdict == pool.Uncounted && mayComplete {
			verdict = f.probe(ctx, feature, mayComplete)
			if !feature.OneImage() {
				f.on.NoteVerdict(f.like.Model, feature, verdict)
			}
		}
		if verdict == pool.Lacked {
			f.noteLack(feature)
			found = true
		}
	}
	return found
}

// probe gives Unprobed if the engine is too busy or too broken to tell.
func (f *fitter) probe(ctx context.Context, feature translate.Feature, mayComplete bool) pool.Verdict {
	ask := func(count counter, chat []byte) counted {
		req := f.like
		req.Body, req.Header = chat, req.Header.Clone()
		if req.Model != "" {
			req.Body = wire.WithModel(chat, req.Model)
		}
		return count(ctx, f.on, req)
	}
	control, trial := f.chat.Probe(feature)
	count := counter(countByRoute)
	without := ask(count, control)
	// The route may count an image that the model then fails to decode.
	if without.tokens < 0 || feature.OneImage() {
		if !mayComplete {
			return pool.Uncounted
		}
		count = countByCompletion
		without = ask(count, control)
	}
	switch {
	case isRefusal(without.status): // so this feature is not the trouble
		return pool.Taken
	case without.status != http.StatusOK:
		return pool.Unprobed
	}
	switch with := ask(count, trial); {
	case isRefusal(with.status):
		return pool.Lacked
	case with.status != http.StatusOK:
		return pool.Unprobed
	case feature.Silent() && f.options().Counted && with.tokens >= 0 && with.tokens <= without.tokens:
		return pool.Lacked
	}
	return pool.Taken
}
