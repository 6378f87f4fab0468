// Package playback sends a trace's requests to an OpenAI-compatible server and times them.
//
// Invariants: a turn is sent only after the one before it has ended. At recorded
// times, TTFT runs from when a request was due, so a backlog cannot hide.
// Memory holds a window of requests and sketches of the timings, never the trace.
package playback

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"math"
	"net"
	"time"

	"github.com/tidwall/gjson"
	"github.com/tidwall/sjson"

	"rekindle/bench"
	"rekindle/bench/rig"
	"rekindle/bench/trace"
)

// Options say where and how a trace is played.
type Options struct {
	URL, APIKey string
	// Model replaces the one that recorded bodies name. Requests that name none get the first that the server lists.
	Model string

	// Speed multiplies the recorded pace. At 0, or without recorded times, a request goes as soon as there is room.
	Speed float64
	// Concurrency bounds the requests in flight. 0 is no bound at recorded times, and otherwise 1.
	Concurrency int

	Scale     float64 // multiplies the lengths of prompts and replies that are made from hash ids
	MaxOutput int     // caps replies; 0 does not
	Seed      uint64
	Timeout   time.Duration // of one request

	// RestartAfter, for RunOnRig, is the number of requests before a kill -9.
	// They have all ended by then, and the clock stops until the engine is back.
	RestartAfter int
	restartWith  func(context.Context) error

	Progress func(done int)
}

// RunOnRig plays the requests through a proxy and an engine that it starts, with an empty store.
func RunOnRig(ctx context.Context, requests iter.Seq2[trace.Request, error], o Options, servers rig.Options) (_ Result, err error) {
	r, err := rig.Start(ctx, servers)
	if err != nil {
		return Result{}, err
	}
	defer func() { err = errors.Join(err, r.Close()) }()
	client := bench.NewClient(r.URL, "")
	defer client.Close()
	// The engine serves one model, whichever a recorded request names.
	o.URL, o.Model = r.URL, cmp.Or(o.Model, bench.ChooseModel(ctx, client, r.Backends[0]))
	if o.RestartAfter > 0 {
		o.restartWith = func(ctx context.Context) error {
			if err := r.Settle(ctx); err != nil {
				return err
			}
			return r.Restart(ctx)
		}
	}
	return Run(ctx, requests, o)
}

// Run plays the requests. It returns what it has measured even with an error.
func Run(ctx context.Context, requests iter.Seq2[trace.Request, error], o Options) (Result, error) {
	p := &player{Options: o, client: bench.NewClient(o.URL, o.APIKey)}
	defer p.client.Close()
	next, stop := iter.Pull2(requests)
	defer stop()
	s := &schedule{player: p, next: next, tally: newTally(), tips: map[uint64]*job{}, ended: make(chan *job)}
	err := s.run(ctx)
	result := s.tally.result()
	result.Model, result.Notes, result.Timed = cmp.Or(p.Model, p.listedModel, s.tally.model), p.notes, s.timed
	if err == nil && result.Errors > 0 && result.Errors == result.Requests {
		err = fmt.Errorf("every request failed: %s", result.Failures[0].Cause)
	}
	return result, err
}

// player turns a trace's request into a timed reply.
type player struct {
	Options
	client      *bench.Client
	sizer       bench.Sizer
	listedModel string
	hasStats    bool
	notes       []string
}

// prepare learns what it must about the server to send requests like the first.
func (p *player) prepare(ctx context.Context, first trace.Request) error {
	ctx, cancel := context.WithTimeout(ctx, p.Timeout)
	defer cancel()
	if first.Body != nil && p.Scale != 1 {
		return errors.New("--scale is for traces of hash ids; recorded bodies are sent as they are")
	}
	stats, err := p.client.Stats(ctx)
	if down, ok := errors.AsType[*net.OpError](err); ok {
		return fmt.Errorf("cannot reach %s: %w; start the server, or correct --url", p.URL, down.Err)
	}
	if p.hasStats = err == nil && gjson.GetBytes(stats.Raw, "states").Exists(); !p.hasStats {
		p.notes = append(p.notes, "The server is not rekindle, so states come from its count of cached tokens alone.")
	}
	if p.Model == "" && !gjson.GetBytes(first.Body, "model").Exists() {
		models, err := p.client.Models(ctx)
		if len(models) == 0 {
			return fmt.Errorf("cannot learn the model's name (%v); give --model, or --api-key if the server needs one", cmp.Or(err, errors.New("/v1/models lists none")))
		}
		p.listedModel = models[0]
	}
	if first.Body == nil {
		return p.calibrate(ctx)
	}
	return nil
}

func (p *player) calibrate(ctx context.Context) (err error) {
	model := cmp.Or(p.Model, p.listedModel)
	p.client.IgnoreEOS = true
	if p.sizer, err = bench.NewSizer(ctx, p.client, model); err != nil && !errors.Is(err, bench.ErrNoUsage) {
		p.client.IgnoreEOS = false // a strict server refuses the extension
		p.sizer, err = bench.NewSizer(ctx, p.client, model)
	}
	if errors.Is(err, bench.ErrNoUsage) {
		p.sizer, err = bench.GuessSizer(), nil
		p.notes = append(p.notes, "The server does not count prompt tokens, so the prompts' lengths are estimates.")
	}
	return err
}

// job is one request on its way.
type job struct {
	trace.Request
	number int
	after  *job // the turn before it, while that has not ended
	done   bool

	due, sent time.Time
	reply     bench.Reply
	verdict   rig.Request // the proxy's, if there is one
	err       error
}

func (p *player) send(ctx context.Context, j *job) {
	ctx, cancel := context.WithTimeoutCause(ctx, p.Timeout, fmt.Errorf("no reply within %s", p.Timeout))
	defer cancel()
	ask := p.fromBlocks
	if j.Body != nil {
		ask = p.fromBody
	}
	j.reply, j.err = ask(ctx, j)
	switch {
	case ctx.Err() != nil:
		j.err = context.Cause(ctx)
	case errors.Is(j.err, bench.ErrNoToken):
		j.err = nil
	}
	if j.err == nil && p.hasStats {
		stats, _ := p.client.Stats(ctx) // without it, the reply's own count gives the state
		j.verdict, _ = stats.Find(j.reply.ID)
	}
}

func (p *player) fromBlocks(ctx context.Context, j *job) (bench.Reply, error) {
	scaled := func(tokens int) int { return max(1, int(math.Round(float64(tokens)*p.Scale))) }
	seeds := make([]uint64, 0, len(j.Blocks)+1)
	for _, block := range j.Blocks {
		seeds = append(seeds, block^p.Seed)
	}
	if len(seeds) == 0 || len(seeds)*j.BlockTokens < j.InputTokens { // a tail that no id names is shared with nothing
		seeds = append(seeds, uint64(j.number)<<32^p.Seed)
	}
	prompt := p.sizer.BlockPrompt(seeds, float64(j.BlockTokens)*p.Scale, scaled(j.InputTokens))
	output := min(scaled(j.OutputTokens), cmp.Or(p.MaxOutput, math.MaxInt))
	j.sent = time.Now()
	return p.client.Chat(ctx, bench.Question(cmp.Or(p.Model, p.listedModel), prompt, output))
}

func (p *player) fromBody(ctx context.Context, j *job) (reply bench.Reply, err error) {
	edits := map[string]any{}
	if p.Model != "" || !gjson.GetBytes(j.Body, "model").Exists() {
		edits["model"] = cmp.Or(p.Model, p.listedModel)
	}
	if p.MaxOutput > 0 && (j.OutputTokens == 0 || j.OutputTokens > p.MaxOutput) {
		const newerName = "max_completion_tokens"
		if gjson.GetBytes(j.Body, newerName).Exists() {
			edits[newerName] = p.MaxOutput
		}
		if edits[newerName] == nil || gjson.GetBytes(j.Body, "max_tokens").Exists() {
			edits["max_tokens"] = p.MaxOutput
		}
	}
	body := j.Body
	for key, value := range edits {
		if body, err = sjson.SetBytes(body, key, value); err != nil {
			return reply, err
		}
	}
	j.sent = time.Now()
	return p.client.Send(ctx, j.Path, body)
}
