package main

import (
	"cmp"
	"context"
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"rekindle/bench"
	"rekindle/bench/playback"
	"rekindle/bench/report"
	"rekindle/bench/trace"
	"rekindle/cache/evict"
)

// traceFlags are replay's flags for playing or simulating a trace.
type traceFlags struct {
	file trace.File
	play playback.Options

	simulate            bool
	capacities, kvBytes string
	policies            []string
}

func (f *traceFlags) addTo(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.StringVar(&f.file.Path, "trace", "", "replay this `FILE` or folder: Mooncake, Bailian, WEKA or OpenAI requests, plain, gzip or zstd")
	flags.IntVar(&f.file.Limit, "limit", 0, "use only the trace's first `N` requests")

	flags.StringVar(&f.play.URL, "url", "", "measure this running proxy, or send the trace to this server")
	flags.StringVar(&f.play.APIKey, "api-key", "", "that server's `KEY` (default: $REKINDLE_API_KEY)")
	flags.Float64Var(&f.play.Speed, "speed", 1, "play the recorded times this many times as fast")
	flags.IntVar(&f.play.Concurrency, "concurrency", 0, "keep `N` requests in flight and ignore the recorded times; with --speed, at most N")
	flags.Float64Var(&f.play.Scale, "scale", 1, "multiply the trace's prompt and reply lengths, by 0.01 for example")
	flags.Uint64Var(&f.play.Seed, "seed", 1, "another seed makes other text, which the server has not cached")
	flags.DurationVar(&f.play.Timeout, "timeout", 10*time.Minute, "the longest that one of the trace's requests may take")
	flags.IntVar(&f.play.RestartAfter, "restart-after", 0, "kill -9 the engine and the proxy after `N` of the trace's requests; needs --config")

	flags.BoolVar(&f.simulate, "simulate", false, "give the trace's hit rate against capacity, with no engine")
	flags.StringVar(&f.capacities, "capacity", "250k,1M,4M,16M,64M", "simulated capacities in `TOKENS`, or disk sizes with --kv-bytes")
	flags.StringSliceVar(&f.policies, "policy", evict.Policies(), "simulated eviction policies")
	flags.StringVar(&f.kvBytes, "kv-bytes", "", "the `SIZE` of one token's KV, such as 128KiB, to give capacities as disk space")
}

func (f *traceFlags) name() string {
	if f.file.Limit > 0 {
		return fmt.Sprintf("%s, at most %d requests", filepath.Base(f.file.Path), f.file.Limit)
	}
	return filepath.Base(f.file.Path)
}

func (f *traceFlags) check(cmd *cobra.Command) error {
	between := func(value, low, high float64) bool { return value >= low && value <= high }
	given, play := cmd.Flags().Changed, f.play
	address, err := url.Parse(play.URL)
	switch {
	case given("limit") && f.file.Limit < 1:
		return fmt.Errorf("--limit is %d; give at least 1", f.file.Limit)
	case !between(play.Speed, 1e-6, 1e12):
		return fmt.Errorf("--speed is %v; give a factor above 0, or --concurrency to ignore the recorded times", play.Speed)
	case given("concurrency") && !between(float64(play.Concurrency), 1, playback.MaxConcurrency):
		return fmt.Errorf("--concurrency is %d; give 1 to %d", play.Concurrency, playback.MaxConcurrency)
	case !between(play.Scale, 1e-6, 1):
		return fmt.Errorf("--scale is %v; give a factor above 0, up to 1", play.Scale)
	case play.Timeout <= 0:
		return fmt.Errorf("--timeout is %v; give a time such as 10m", play.Timeout)
	case given("restart-after") && play.RestartAfter < 1:
		return fmt.Errorf("--restart-after is %d; give at least 1", play.RestartAfter)
	case given("url") && (err != nil || address.Host == "" || address.Scheme != "http" && address.Scheme != "https"):
		return fmt.Errorf("--url is %q; give one such as http://127.0.0.1:8080", play.URL)
	}
	return nil
}

// playOptions checks the whole trace first, so that a bad line costs no run.
func (f *replayFlags) playOptions(cmd *cobra.Command, progress *bench.Progress) (playback.Options, error) {
	o, given := f.trace.play, cmd.Flags().Changed
	if given("max-tokens") {
		o.MaxOutput = f.plan.MaxTokens
		if o.MaxOutput < 1 {
			return o, fmt.Errorf("--max-tokens is %d; give at least 1", o.MaxOutput)
		}
	}
	if given("concurrency") && !given("speed") {
		o.Speed = 0
	}
	file := f.trace.file
	file.Progress = func(percent int) { progress.Show(percent, 100, "checking the trace") }
	total, err := file.Count(cmd.Context())
	if total > 0 && o.RestartAfter >= total {
		err = fmt.Errorf("--restart-after is %d, but only %d requests are played; give fewer", o.RestartAfter, total)
	}
	o.Model, o.Progress = f.plan.Model, func(done int) { progress.Show(done, total, "requests") }
	return o, err
}

func (f *replayFlags) playToURL(cmd *cobra.Command) (report.Report, error) {
	progress := bench.NewProgress(cmd.ErrOrStderr())
	defer progress.Clear()
	o, err := f.playOptions(cmd, progress)
	if err != nil {
		return nil, err
	}
	o.APIKey = cmp.Or(o.APIKey, os.Getenv("REKINDLE_API_KEY"))
	result, err := playback.Run(cmd.Context(), f.trace.file.Requests(), o)
	if result.Requests == 0 {
		return nil, err
	}
	method := f.trace.method(cmd.Context(), o, result)
	method.Machine += " (the client)"
	return &report.Traffic{Result: result, Method: method}, err
}

// playOnRig plays the trace once for each persistence mode, each time on an empty store.
func (f *replayFlags) playOnRig(cmd *cobra.Command) (report.Report, error) {
	if !cmd.Flags().Changed("persist") && f.trace.play.RestartAfter == 0 {
		f.persist = "on"
	}
	modes, err := f.persistModes()
	if err != nil {
		return nil, err
	}
	servers, err := f.rigOptions()
	if err != nil {
		return nil, err
	}
	progress := bench.NewProgress(cmd.ErrOrStderr())
	defer progress.Clear()
	o, err := f.playOptions(cmd, progress)
	if err != nil {
		return nil, err
	}
	servers.NoPersist = !modes[0]
	result, err := playback.RunOnRig(cmd.Context(), f.trace.file.Requests(), o, servers)
	if result.Requests == 0 {
		return nil, err
	}
	r := &report.Traffic{Result: result, Method: f.trace.method(cmd.Context(), o, result)}
	r.Method.Engine, r.Method.Model = engineName(servers, result.Engine), filepath.Base(result.Model)
	if servers.NoPersist {
		r.Method.Workload += ", persistence off"
	}
	if err == nil && len(modes) > 1 {
		servers.NoPersist = true
		result, err = playback.RunOnRig(cmd.Context(), f.trace.file.Requests(), o, servers)
		r.Without = &result
	}
	return r, err
}

func (f *traceFlags) method(ctx context.Context, o playback.Options, result playback.Result) report.Method {
	parts := []string{f.name()}
	for _, part := range []struct {
		applies bool
		format  string
		value   any
	}{
		{result.Timed, "recorded times at speed %v", o.Speed},
		{!result.Timed || o.Concurrency > 0, "concurrency %d", max(o.Concurrency, 1)},
		{o.Scale != 1, "lengths × %v", o.Scale},
		{o.MaxOutput > 0, "replies of at most %d tokens", o.MaxOutput},
		{o.RestartAfter > 0, "kill -9 after %d requests", o.RestartAfter},
	} {
		if part.applies {
			parts = append(parts, fmt.Sprintf(part.format, part.value))
		}
	}
	return report.Method{
		Machine: report.Machine(context.WithoutCancel(ctx)), Engine: result.Engine, Model: result.Model,
		Trials: 1, Seed: o.Seed, Workload: strings.Join(parts, ", "),
	}
}
