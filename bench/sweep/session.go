package sweep

import (
	"context"
	"errors"
	"fmt"
	"math"
	"os/exec"
	"slices"

	"rekindle/backend"
	"rekindle/bench"
	"rekindle/bench/rig"
)

// session is one configuration, running behind a proxy with an empty store.
type session struct {
	grid    *Grid
	rig     *rig.Rig
	client  *bench.Client
	model   string
	sizer   bench.Sizer
	version string // the engine's
	round   int
}

func (r *runner) open(ctx context.Context, c Config, round int) (*session, error) {
	config, err := r.backend(c)
	if err != nil {
		return nil, err
	}
	if _, err := exec.LookPath(config.Command[0]); err != nil {
		return nil, fmt.Errorf("%w; install it, or give its path as the grid's program", err)
	}
	servers, err := rig.Start(ctx, rig.Options{Binary: r.Binary, Backends: []backend.Config{config}, Timeout: r.grid.Timeout})
	if err != nil {
		return nil, err
	}
	s := &session{grid: r.grid, rig: servers, client: bench.NewClient(servers.URL, ""), round: round}
	s.client.IgnoreEOS = true
	sizing, cancel := context.WithTimeout(ctx, r.grid.Timeout)
	defer cancel()
	s.model = bench.ChooseModel(sizing, s.client, servers.Backends[0])
	if s.sizer, err = bench.NewSizer(sizing, s.client, s.model); err == nil {
		err = s.warmUp(ctx)
	}
	if err != nil {
		s.close()
		return nil, err
	}
	return s, nil
}

func (s *session) close() {
	s.client.Close()
	_ = s.rig.Close() // fails only to delete temporary files
}

// warmUp runs prefill and decoding once, untimed, on a prompt that no trial uses.
func (s *session) warmUp(ctx context.Context) error {
	reply, err := s.ask(ctx, s.prompt(minDepth, -1), min(s.grid.OutputTokens, 16))
	s.version = reply.Fingerprint
	return err
}

// prompt is the same for every configuration, so that their trials are alike.
func (s *session) prompt(depth, attempt int) string {
	// Not every engine can be told to ignore the end of a reply, so the prompt asks for a long one.
	const request, requestWords = " Tell each one's long story, at length.", 8
	requestTokens := requestWords * depth / max(s.sizer.Words(depth), 1)
	return s.sizer.Prompt(s.grid.Scoring.Seed<<48^uint64(s.round)<<40^uint64(depth)<<14^uint64(attempt+1), depth-requestTokens) + request
}

// ask returns once the reply's KV is saved, so that no save runs beside the next trial.
func (s *session) ask(ctx context.Context, prompt string, tokens int) (bench.Reply, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, s.grid.Timeout, fmt.Errorf("no reply within the timeout of %s", s.grid.Timeout))
	defer cancel()
	reply, err := s.client.Chat(ctx, bench.Question(s.model, prompt, tokens))
	if ctx.Err() != nil {
		return reply, context.Cause(ctx)
	} else if err != nil && !errors.Is(err, bench.ErrNoToken) {
		return reply, err
	}
	return reply, s.rig.Settle(ctx)
}

func mostlyCached(reply bench.Reply) bool { return 2*reply.CachedTokens >= reply.PromptTokens }

// objection says why a reply is no trial, if it is not.
func (s *session) objection(reply bench.Reply) string {
	switch {
	case reply.CompletionTokens < s.grid.OutputTokens:
		return fmt.Sprintf("the reply ended early, after %d of %d tokens; lower output_tokens", max(reply.CompletionTokens, 0), s.grid.OutputTokens)
	case len(reply.Gaps) == 0:
		return "the reply came in one piece, so it has no decoding time"
	case mostlyCached(reply):
		return "the prompt was cached"
	}
	return ""
}

// coldTrials adds trials to d, each followed by a memory hit in the first
// round. It returns their prompts. Half of its attempts may be rejected.
func (s *session) coldTrials(ctx context.Context, depth int, d *depthTrials) (prompts []string, err error) {
	var objection string
	var written, computed float64
	for attempt := 0; len(prompts) < s.grid.Trials && attempt < 2*s.grid.Trials; attempt++ {
		before, err := s.rig.Stats(ctx)
		if err != nil {
			return nil, err
		}
		prompt := s.prompt(depth, attempt)
		reply, err := s.ask(ctx, prompt, s.grid.OutputTokens)
		if err != nil {
			return nil, err
		}
		if why := s.objection(reply); why != "" {
			objection = why
			d.Rejected++
			continue
		}
		prompts = append(prompts, prompt)
		d.Cold = append(d.Cold, trial{s.round, bench.Millis(reply.TTFT), bench.Millis(reply.Total), reply.CompletionTokens})
		if s.round > 0 {
			continue
		}
		after, err := s.rig.Stats(ctx)
		if err != nil {
			return nil, err
		}
		written += float64(after.Cache.BytesWritten - before.Cache.BytesWritten)
		computed += float64(reply.PromptTokens + reply.CompletionTokens)
		d.KVBytes = math.Round(written / computed)
		if err := s.hit(ctx, prompt, d, &d.Prefix, "a repeated prompt was not reused from memory"); err != nil {
			return nil, err
		}
	}
	if len(prompts) == 0 {
		return nil, fmt.Errorf("every trial was rejected: %s", objection)
	}
	return prompts, nil
}

// hit times a prompt that should be cached. A miss is timed too, with a warning.
func (s *session) hit(ctx context.Context, prompt string, d *depthTrials, into *[]float64, miss string) error {
	reply, err := s.ask(ctx, prompt, min(s.grid.OutputTokens, 2))
	if err != nil {
		return err
	}
	if reply.TTFT > 0 {
		*into = append(*into, bench.Millis(reply.TTFT))
	}
	if !mostlyCached(reply) && !slices.Contains(d.Warnings, miss) {
		d.Warnings = append(d.Warnings, miss)
	}
	return nil
}

// restartTrials kills the proxy and the engine, and sends each prompt again.
func (s *session) restartTrials(ctx context.Context, m *measurement, prompts map[int][]string) error {
	if err := s.rig.Restart(ctx); err != nil {
		return err
	}
	if err := s.warmUp(ctx); err != nil {
		return err
	}
	for _, depth := range s.grid.Depths {
		for _, prompt := range prompts[depth] {
			d := m.Depths[depth]
			if err := s.hit(ctx, prompt, d, &d.Restart, "a prompt was not restored after the restart"); err != nil {
				return err
			}
		}
	}
	return nil
}
