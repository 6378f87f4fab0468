package llamacpp

import (
	"context"
	"encoding/json"
	"slices"
	"time"

	"github.com/tidwall/gjson"

	"rekindle/backend"
	"rekindle/backend/internal/snapshots"
	"rekindle/cache"
)

// A prefill can be done in steps: each is a task of rekindle's own for a prefix of the prompt,
// and the request itself comes last. No token is computed twice, and the slot can be copied, or
// gets a checkpoint, after each. Other requests go on meanwhile, as they would on the bare engine.

const (
	// A step that turns out to have been wasted is not tried again for this long.
	stepsPause = 10 * time.Minute
	// maxSteps bounds those of a request whose slot keeps being taken by other clients of the engine.
	maxSteps = 256
	// Where each snapshot needs a copy of the whole slot, one is taken only for this part of the prompt or more.
	copyFraction = 32
)

// stepsRunAlone reports whether other requests must wait for a step. A task that starts just as
// a step ends may move its work to the RAM cache, which cannot be used once tenants are kept apart.
// Only a probe that saves shows whether the engine does that.
func (r *run) stepsRunAlone() bool {
	return r.profile.Mixed && (r.profile.ClearsIdle || !r.profile.Saves)
}

// planSteps sets where req's prefill stops, given how it starts and how much of it has been seen before.
func (r *run) planSteps(ctx context.Context, req *request, c choice, seen int) {
	if req.planned || !req.store {
		return
	}
	req.planned = true
	var stops []int
	if r.stateful() {
		stops = r.snapshotStops(ctx, req, c, seen)
	}
	// No other request is to wait longer for a snapshot than it would for one of the engine's batches.
	if r.stepsRunAlone() && r.profile.Checkpoints {
		stops = slices.DeleteFunc(stops, func(at int) bool { return at-c.have > r.settings.Batch })
	}
	if shared := r.sharedWithWaiting(ctx, req); shared-c.have >= sharedPrefillTokens {
		stops = append(stops, shared)
	}
	// A client that watches the progress of its prefill must see all of it.
	if len(stops) == 0 || req.field("return_progress").Bool() || time.Since(time.Unix(0, r.stepWasted.Load())) < stepsPause {
		return
	}
	if r.stateful() {
		stops = append(stops, r.skippedPlaces(ctx, req, c, slices.Max(stops))...)
	}
	slices.Sort(stops)
	req.stops = stops
}

// snapshotStops lists the policy's places at which the engine leaves no checkpoint by itself.
func (r *run) snapshotStops(ctx context.Context, req *request, c choice, seen int) (stops []int) {
	p := snapshots.Prompt{Tokens: len(req.tokens), LastMessageEnd: len(req.tokens) - r.templateTail(ctx, req), Fork: seen, Opening: req.outgoing.Opening}
	if c.from != nil {
		p.Resumed, p.Fork = c.from.checkpointBy(c.have), max(seen, cache.SharedTokens(c.from.tokens, req.tokens))
		if c.have == len(c.from.tokens) {
			p.Resumed = c.have
		}
	}
	if c.have < p.Tokens/2 {
		p.SystemEnd = r.systemEnd(ctx, req)
	}
	var own []int
	if r.profile.Checkpoints {
		own = r.enginesPlaces(p.Tokens)
		req.selfServing = own[len(own)-1] <= p.LastMessageEnd
	}
	last := p.Resumed
	for _, place := range snapshots.Places(p) {
		if place.Lasting {
			req.lasting = append(req.lasting, place.At)
		}
		covered := slices.ContainsFunc(own, func(at int) bool { return at <= place.At && place.At < at+nearTokens })
		if !covered && (r.profile.Checkpoints || place.Lasting || (place.At-last)*copyFraction >= place.At) {
			stops, last = append(stops, place.At), place.At
		}
	}
	return stops
}

// skippedPlaces lists where the engine would take checkpoints in the stretch that the steps compute.
// It takes them only within the request itself, so steps must end there too.
func (r *run) skippedPlaces(ctx context.Context, req *request, c choice, lastStop int) []int {
	places := r.enginesPlaces(len(req.tokens))
	if r.profile.Checkpoints && lastStop-c.have >= 2*snapshots.MinGap {
		places = append(places, r.lastUserStart(ctx, req))
	}
	return slices.DeleteFunc(places, func(at int) bool { return at < c.have+snapshots.MinGap || at > lastStop-nearTokens })
}

// nextStop is where req's next step ends, or 0 if the rest is for the request itself.
func (r *run) nextStop(req *request, c choice) int {
	text := min(req.text(), req.resumable())
	if req.steps >= maxSteps || text == 0 {
		return 0
	}
	// A stop before what the engine has would cut the slot back. One just there has it compute the last token again, which only a window allows.
	req.stops = slices.DeleteFunc(req.stops, func(at int) bool {
		return at < c.have || at > text || at == c.have && c.from != nil && at <= c.from.shortest
	})
	if len(req.stops) > 0 {
		stop := req.stops[0]
		req.stops = slices.DeleteFunc(req.stops, func(at int) bool { return at < stop+nearTokens })
		return stop
	}
	// This route cannot be told a slot. With all but one token in place, nothing else in the engine can matter.
	astray := c.pinned && c.have > 0 && r.enginesSlot(req) != c.slot || r.misleads(c.from, req)
	if !req.steerable() && c.have < text && text == len(req.tokens)-1 && (r.profile.Mixed || astray) {
		return text
	}
	return 0
}

// launchStep readies the engine for req's tokens up to stop, and returns the call that computes them.
func (r *run) launchStep(ctx context.Context, req *request, c choice, stop int) (detour, error) {
	body, _ := json.Marshal(r.server.named(req.adapterFields(fields{"prompt": req.tokens[:stop], "n_predict": 1, "cache_prompt": true}))) // plain data
	step := &request{
		run: r, outgoing: &backend.Request{Body: body}, scope: req.scope, store: req.store, lasting: req.lasting, continues: req.continues,
		asksFor: anySlot, prompt: req.first(stop), finished: make(chan struct{}),
	}
	step.rendering.Store(&rendering{texts: [][]int32{step.tokens}})
	// A shorter prompt could make the engine choose otherwise.
	c.pinned = c.pinned || c.have > 0 && c.from == r.slots[c.slot].held
	outgoing := step.outgoing
	if err := r.steer(ctx, step, c); err != nil {
		return nil, err
	}
	r.launch(step)
	step.stepOf = req
	req.step, req.steps, req.continues = step, req.steps+1, nil
	return func(ctx context.Context) error {
		reply, err := r.server.postRaw(ctx, "/completion", outgoing.Body)
		step.Finish(req.countStep(reply, err, stop))
		if refused(err) {
			req.steps = maxSteps // the request itself will get the engine's answer
			return nil
		}
		return err
	}, nil
}

// countStep adds a step that has ended to req's own prefill, and returns its outcome.
func (req *request) countStep(reply gjson.Result, err error, tokens int) backend.Outcome {
	if err != nil {
		return backend.NoCounts
	}
	cached := int(reply.Get("timings.cache_n").Int())
	took := time.Duration(reply.Get("timings.prompt_ms").Float() * float64(time.Millisecond))
	req.prefilled, req.prefillTook = min(tokens, req.prefilled+tokens-cached), req.prefillTook+took
	return backend.Outcome{Complete: true, PromptTokens: tokens, CachedTokens: cached, Prefill: took}
}

// resume goes on with a request whose step has ended.
func (r *run) resume(ctx context.Context, req *request) (detour, error) {
	step := req.step
	req.step = nil
	// Its checkpoint stays in the slot, so a copy can wait until the reply has ended, unless others need it now.
	if waiter := r.closestWaiting(req); r.slots[step.slot].request == step && !step.failed() && waiter == nil && (r.profile.Checkpoints || !r.stateful()) {
		req.continues = step
	}
	if err := r.copyOutFinished(ctx, req.continues); err != nil {
		return nil, err
	}
	s := r.slots[step.slot]
	if have := r.usable(s.held, req); !s.busy && have == len(step.tokens) {
		return r.proceed(ctx, req, choice{step.slot, true, s.held, have})
	}
	req.continues = nil
	if err := r.copyOutFinished(ctx, nil); err != nil {
		return nil, err
	}
	return r.place(ctx, req)
}
