package main

import (
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"rekindle/backend"
	"rekindle/bench"
	"rekindle/bench/rig"
)

type replayFlags struct {
	config, contexts, persist string
	plan                      bench.Plan
	prewarm, json, csv        bool
}

func newReplayCommand() *cobra.Command {
	var f replayFlags
	cmd := &cobra.Command{
		Use:   "replay --config FILE",
		Short: "Measure time to first token when cold, from memory, from the store and after kill -9",
		Long: `Starts the configured engine behind a proxy with a temporary store and free ports,
and times four states at each context size:

  cold     a prompt that the engine has never seen
  prefix   the same prompt again, from the engine's memory
  warm     again, after the engine's memory is emptied
  restart  again, after kill -9 of the engine and the proxy

It fails if a restored reply differs from the reply from memory.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return f.replayStates(cmd) },
	}
	flags := cmd.Flags()
	flags.StringVar(&f.config, "config", "", "the config `FILE`; its first backend with a command is measured")
	flags.StringVar(&f.contexts, "contexts", "1k,2k,4k,8k,16k", "context sizes in tokens")
	flags.IntVar(&f.plan.Trials, "trials", 3, "trials a row")
	flags.IntVar(&f.plan.ColdTrials, "cold-trials", 0, "trials of rows that prefill the whole prompt (default: --trials if given, else 1)")
	flags.StringVar(&f.persist, "persist", "both", "persistence: on, off or both")
	flags.StringSliceVar(&f.plan.States, "states", bench.States, "the rows wanted")
	flags.BoolVar(&f.prewarm, "prewarm", false, "let the proxy load prefixes as the engine starts, so that a restart may need no restore")
	flags.IntVar(&f.plan.MaxTokens, "max-tokens", 16, "tokens in each reply")
	flags.StringVar(&f.plan.Model, "model", "", "the model's `NAME` in requests (default: the one that the engine serves)")
	flags.BoolVar(&f.json, "json", false, "print JSON")
	flags.BoolVar(&f.csv, "csv", false, "print CSV")
	cmd.MarkFlagsMutuallyExclusive("json", "csv")
	return cmd
}

func (f *replayFlags) replayStates(cmd *cobra.Command) error {
	if err := f.completePlan(cmd); err != nil {
		return err
	}
	if f.config == "" {
		return errors.New("give --config FILE, whose [[backend]] has the command that starts the engine")
	}
	options, err := rigOptions(f.config)
	if err != nil {
		return err
	}
	options.Prewarm = f.prewarm
	rows, err := bench.Replay(cmd.Context(), options, f.plan, cmd.ErrOrStderr())
	if len(rows) > 0 { // a replay that stops late has still cost minutes
		err = errors.Join(err, f.writeRows(cmd.OutOrStdout(), rows))
	}
	return err
}

func (f *replayFlags) completePlan(cmd *cobra.Command) (err error) {
	if f.plan.Contexts, err = bench.ParseContexts(f.contexts); err != nil {
		return fmt.Errorf("--contexts: %w", err)
	}
	switch strings.ToLower(f.persist) {
	case "on", "true":
		f.plan.Persist = []bool{true}
	case "off", "false":
		f.plan.Persist = []bool{false}
	case "both":
		f.plan.Persist = []bool{true, false}
	default:
		return fmt.Errorf("--persist is %q; give on, off or both", f.persist)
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
func rigOptions(path string) (rig.Options, error) {
	cfg, err := loadConfig(path)
	if err != nil {
		return rig.Options{}, err
	}
	at := slices.IndexFunc(cfg.Backends, func(b backend.Config) bool { return len(b.Command) > 0 })
	if at < 0 {
		return rig.Options{}, fmt.Errorf("%s: the engine must be started and killed, so give a [[backend]] with a command", path)
	}
	self, err := os.Executable()
	limits := map[string]any{
		"max_body":      fmt.Sprintf("%dB", cfg.MaxBody),
		"start_timeout": cfg.StartTimeout.String(),
		"cache":         map[string]any{"max_size": fmt.Sprintf("%dB", cfg.Cache.MaxSize)},
	}
	return rig.Options{Binary: self, Backends: cfg.Backends[at : at+1], Settings: limits}, err
}

func (f *replayFlags) writeRows(w io.Writer, rows []bench.Row) error {
	switch {
	case f.json:
		return printJSON(w, map[string]any{"rows": rows})
	case f.csv:
		return bench.WriteCSV(w, rows)
	}
	return bench.WriteTable(w, rows)
}
