package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"rekindle/backend"
	"rekindle/bench"
	"rekindle/bench/report"
	"rekindle/bench/rig"
)

type replayFlags struct {
	config, contexts, persist string
	plan                      bench.Plan
	prewarm                   bool
	trace                     traceFlags
	fleet                     fleetFlags
	output                    reportFlags
}

func newReplayCommand() *cobra.Command {
	var f replayFlags
	cmd := &cobra.Command{
		Use:   "replay (--url URL | --config FILE | --trace FILE)",
		Short: "Measure time to first token by cache state, play a trace, or size the cache for one",
		Long: `Starts the configured engine behind a proxy with a temporary store and free ports,
and times four states at each context size:

  cold     a prompt that the engine has never seen
  prefix   the same prompt again, from the engine's memory
  warm     again, after the engine's memory is emptied
  restart  again, after kill -9 of the engine and the proxy

It fails if a restored reply differs from the reply from memory.

With --url it times cold, prefix and warm on a running proxy instead. It restarts
nothing there, leaves other KV alone, and removes its own.

With --trace it plays recorded traffic instead, or simulates a cache for it.`,
		Example: `  rekindle replay --url http://127.0.0.1:8080 --contexts 1k,4k
  rekindle replay --config config.toml --contexts 1k,4k --out report.html
  rekindle replay --trace day.jsonl --url http://127.0.0.1:8080 --speed 10
  rekindle replay --trace day.jsonl --config config.toml --restart-after 100
  rekindle replay --trace day.jsonl --simulate --capacity 1M,4M --kv-bytes 128KiB
  rekindle replay --trace day.jsonl --simulate --replicas 4,8 --capacity 1M --store 64M`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return f.run(cmd) },
	}
	flags := cmd.Flags()
	flags.StringVar(&f.config, "config", "", "the config `FILE`; its first backend with a command is measured")
	flags.StringVar(&f.contexts, "contexts", "1k,2k,4k,8k,16k", "context sizes in tokens")
	flags.IntVar(&f.plan.Trials, "trials", 3, "trials a row")
	flags.IntVar(&f.plan.ColdTrials, "cold-trials", 0, "trials of rows that prefill the whole prompt (default: --trials if given, else 1)")
	flags.StringVar(&f.persist, "persist", "both", "persistence: on, off or both; for a trace without --restart-after, on")
	flags.StringSliceVar(&f.plan.States, "states", bench.States, "the rows wanted")
	flags.BoolVar(&f.prewarm, "prewarm", false, "let the proxy load prefixes as the engine starts, so that a restart may need no restore")
	flags.IntVar(&f.plan.MaxTokens, "max-tokens", 16, "tokens in each reply; for a trace, a cap that holds only if it is given")
	flags.StringVar(&f.plan.Model, "model", "", "the model's `NAME` in requests (default: the one that the engine serves)")
	f.trace.addTo(cmd)
	f.fleet.addTo(cmd)
	f.output.addTo(cmd)
	return cmd
}

// replayMode is one of the things that replay does, with the flags that it takes besides those for the report.
type replayMode struct {
	name  string
	flags string
	run   func(*cobra.Command) (report.Report, error)
}

func (f *replayFlags) mode() replayMode {
	const playing = "trace limit speed concurrency scale seed timeout model max-tokens "
	switch {
	case f.trace.simulate && f.fleet.replicas != nil:
		return replayMode{"--simulate --replicas", "trace limit simulate speed " + fleetFlagNames, f.simulateFleet}
	case f.trace.simulate:
		return replayMode{"--simulate", "trace limit simulate capacity policy kv-bytes", f.simulateTrace}
	case f.trace.play.URL != "" && f.trace.file.Path == "":
		return replayMode{"--url without --trace", "url api-key contexts trials cold-trials states max-tokens model", f.replayOnURL}
	case f.trace.play.URL != "":
		return replayMode{"--url", playing + "url api-key", f.playToURL}
	case f.trace.file.Path != "":
		return replayMode{"--trace --config", playing + "config persist prewarm restart-after", f.playOnRig}
	}
	return replayMode{"without --trace", "config contexts trials cold-trials persist states prewarm max-tokens model", f.replayStates}
}

func (f *replayFlags) run(cmd *cobra.Command) (err error) {
	switch traced, target := f.trace.file.Path != "", f.trace.simulate || f.trace.play.URL != ""; {
	case f.trace.simulate && !traced:
		return errors.New("give --trace FILE")
	case traced && !target && f.config == "":
		return errors.New("give --url of a running server, --config to start one, or --simulate")
	}
	mode := f.mode()
	cmd.Flags().Visit(func(flag *pflag.Flag) {
		if !slices.Contains(strings.Fields(mode.flags+" json csv out"), flag.Name) {
			err = fmt.Errorf("--%s does not apply to replay %s; see rekindle replay --help", flag.Name, mode.name)
		}
	})
	if err := cmp.Or(err, f.trace.check(cmd), f.output.check(f.trace.file.Path, f.config)); err != nil {
		return err
	}
	r, err := mode.run(cmd)
	if r != nil { // a replay that stops late has still cost minutes
		err = errors.Join(err, f.output.write(cmd, r))
	}
	return err
}

func (f *replayFlags) replayStates(cmd *cobra.Command) (report.Report, error) {
	if err := f.completePlan(cmd); err != nil {
		return nil, err
	}
	if f.config == "" {
		return nil, errors.New("give --url of a running proxy, or --config FILE, whose [[backend]] has the command that starts the engine")
	}
	options, err := f.rigOptions()
	if err != nil {
		return nil, err
	}
	method := report.Method{Machine: report.Machine(cmd.Context()), Trials: f.plan.Trials}
	out, err := bench.Replay(cmd.Context(), options, f.plan, cmd.ErrOrStderr())
	if len(out.Rows) == 0 {
		return nil, err
	}
	method.Engine, method.Model, method.Seed = engineName(options, out.Engine), filepath.Base(out.Model), out.Seed
	method.Workload = fmt.Sprintf("one request at a time, %d output tokens, %d of the trials for a full prefill, prewarming %s",
		f.plan.MaxTokens, f.plan.ColdTrials, bench.OnOff(f.prewarm))
	return &report.States{Rows: out.Rows, Method: method}, err
}

func (f *replayFlags) replayOnURL(cmd *cobra.Command) (report.Report, error) {
	if !cmd.Flags().Changed("states") {
		f.plan.States = []string{bench.Cold, bench.Prefix, bench.Warm}
	}
	if err := f.completePlan(cmd); err != nil {
		return nil, err
	}
	key := (&proxyFlags{key: f.trace.play.APIKey}).apiKey()
	out, err := bench.ReplayOn(cmd.Context(), f.trace.play.URL, key, f.plan, cmd.ErrOrStderr())
	if len(out.Rows) == 0 {
		return nil, err
	}
	return &report.States{Rows: out.Rows, Method: report.Method{
		Machine: report.Machine(cmd.Context()) + " (the client)", Trials: f.plan.Trials, Seed: out.Seed, Engine: out.Engine, Model: filepath.Base(out.Model),
		Workload: fmt.Sprintf("one request at a time on a running proxy, beside its own traffic; new prompts, %d output tokens, %d of the trials for a full prefill",
			f.plan.MaxTokens, f.plan.ColdTrials),
	}}, err
}

func engineName(options rig.Options, version string) string {
	return strings.TrimSpace(strings.TrimPrefix(options.Backends[0].Kind, "auto") + " " + version)
}

func (f *replayFlags) persistModes() ([]bool, error) {
	switch strings.ToLower(f.persist) {
	case "on", "true":
		return []bool{true}, nil
	case "off", "false":
		return []bool{false}, nil
	case "both":
		return []bool{true, false}, nil
	}
	return nil, fmt.Errorf("--persist is %q; give on, off or both", f.persist)
}

func (f *replayFlags) completePlan(cmd *cobra.Command) (err error) {
	if f.plan.Contexts, err = bench.ParseContexts(f.contexts); err != nil {
		return fmt.Errorf("--contexts: %w", err)
	}
	if f.plan.Persist, err = f.persistModes(); err != nil {
		return err
	}
	f.plan.States = strings.Fields(strings.ToLower(strings.Join(f.plan.States, " ")))
	switch flags := cmd.Flags(); {
	case flags.Changed("cold-trials"):
		if !flags.Changed("trials") {
			f.plan.Trials = max(f.plan.Trials, f.plan.ColdTrials)
		}
	case flags.Changed("trials"):
		f.plan.ColdTrials = f.plan.Trials
	default:
		f.plan.ColdTrials = 1
	}
	return f.plan.Check()
}

// rigOptions runs this binary in front of the first engine that the config can start.
// The config's limits hold; its store, keys and other backends stay out of it.
func (f *replayFlags) rigOptions() (rig.Options, error) {
	cfg, err := loadConfig(f.config)
	if err != nil {
		return rig.Options{}, err
	}
	at := slices.IndexFunc(cfg.Backends, func(b backend.Config) bool { return len(b.Command) > 0 })
	if at < 0 {
		return rig.Options{}, fmt.Errorf("%s: the engine must be started and killed, so give a [[backend]] with a command, or measure the running proxy with --url", f.config)
	}
	engine := &cfg.Backends[at]
	engine.OnDemand, engine.Group, engine.IdleTimeout = false, "", backend.Duration{} // its start must be no part of a request's time
	self, err := os.Executable()
	store := map[string]any{"max_size": fmt.Sprintf("%dB", cfg.Cache.MaxSize), "eviction": cfg.Cache.Eviction}
	if cfg.Cache.MinFree != nil {
		store["min_free"] = fmt.Sprintf("%dB", *cfg.Cache.MinFree)
	}
	limits := map[string]any{
		"max_body":      fmt.Sprintf("%dB", cfg.MaxBody),
		"start_timeout": cfg.StartTimeout.String(),
		"cache":         store,
	}
	return rig.Options{Binary: self, Backends: cfg.Backends[at : at+1], Settings: limits, Prewarm: f.prewarm}, err
}
