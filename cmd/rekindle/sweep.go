package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"

	"rekindle/bench"
	"rekindle/bench/report"
	"rekindle/bench/sweep"
)

type sweepFlags struct {
	config, from, dir string
	profile, baseline string
	fresh             bool
	output            reportFlags
}

func newSweepCommand() *cobra.Command {
	var f sweepFlags
	cmd := &cobra.Command{
		Use:   "sweep (--config GRID | --from CSV)",
		Short: "Measure and rank engine configurations, or rank recorded ones",
		Long: `Starts each configuration of a grid, measures its speed and perplexity, ranks
them and writes the winner as a config.toml. Run it again to resume. A grid:

  engine   = "llamacpp"        # or vllm, mlx
  contexts = ["8k", "16k"]
  kv       = ["k16v16", "k8v8"]
  depths   = ["1k", "12k"]     # prompt lengths; the first decides the ranking

  [quant]                      # label = model
  F16    = "model-f16.gguf"
  Q4_K_M = "model-q4_k_m.gguf"

  [regime]                     # label = further engine flags
  default = []
  long    = ["-ub", "2048"]`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return f.run(cmd) },
	}
	flags := cmd.Flags()
	flags.StringVar(&f.config, "config", "", "measure the grid in this TOML `FILE`")
	flags.StringVar(&f.from, "from", "", "rank the figures in this `CSV`: quant, ctx, kv, regime, tps, ttft_ms, itl_ms, ppl")
	flags.StringVar(&f.profile, "profile", "", "the score's weights: balanced, latency or quality (default: the grid's, else balanced)")
	flags.StringVar(&f.baseline, "baseline", "", "the `QUANT` to compare the winner with (default: the most precise)")
	flags.StringVar(&f.dir, "dir", "", "the `FOLDER` for progress and the winner (default: the grid's name, ending in .sweep)")
	flags.BoolVar(&f.fresh, "fresh", false, "measure everything again")
	f.output.addTo(cmd)
	for _, name := range []string{"config", "dir", "fresh"} {
		cmd.MarkFlagsMutuallyExclusive("from", name)
	}
	return cmd
}

func (f *sweepFlags) run(cmd *cobra.Command) error {
	if f.config == "" && f.from == "" {
		return errors.New("give --config GRID to measure configurations, or --from CSV to rank recorded ones")
	}
	if err := f.output.check(f.config, f.from); err != nil {
		return err
	}
	get := f.measure
	if f.from != "" {
		get = f.rankRecorded
	}
	r, err := get(cmd)
	if r == nil {
		return err
	}
	if r.Best == nil && len(r.Rows) > 0 {
		err = fmt.Errorf("no configuration has a score; %q: %s", r.Rows[0].Config, r.Rows[0].Error)
	}
	return errors.Join(err, f.output.write(cmd, r))
}

func (f *sweepFlags) scoring(s sweep.Scoring) (_ sweep.Scoring, err error) {
	s.Baseline = cmp.Or(f.baseline, s.Baseline)
	s.Profile, err = sweep.ProfileNamed(cmp.Or(f.profile, s.Profile.Name))
	return s, err
}

func (f *sweepFlags) rankRecorded(*cobra.Command) (*report.Sweep, error) {
	scoring, err := f.scoring(sweep.Scoring{})
	if err != nil {
		return nil, err
	}
	depths, err := sweep.ReadCSV(f.from)
	if err != nil {
		return nil, err
	}
	ranking, err := sweep.Rank(depths, scoring)
	if err != nil {
		return nil, err
	}
	return &report.Sweep{Ranking: ranking, Method: report.Method{Workload: "figures recorded in " + filepath.Base(f.from)}}, nil
}

func (f *sweepFlags) measure(cmd *cobra.Command) (*report.Sweep, error) {
	grid, err := sweep.ReadGrid(f.config, tunableEngines)
	if err != nil {
		return nil, err
	}
	if grid.Scoring, err = f.scoring(grid.Scoring); err != nil {
		return nil, err
	}
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	progress := bench.NewProgress(cmd.ErrOrStderr())
	defer progress.Clear()
	options := sweep.Options{
		Binary: self, Dir: cmp.Or(f.dir, strings.TrimSuffix(f.config, filepath.Ext(f.config))+".sweep"),
		Machine: report.Machine(cmd.Context()), Fresh: f.fresh, Progress: progress.Show,
	}
	out, err := sweep.Run(cmd.Context(), grid, options)
	if out.Rows == nil {
		return nil, err
	}
	return &report.Sweep{Ranking: out.Ranking, ConfigPath: out.ConfigPath, Method: report.Method{
		Machine: options.Machine, Engine: strings.TrimSpace(grid.Engine.Kind + " " + strings.Join(out.EngineVersions, ", ")),
		Model: strings.Join(out.Models, ", "), Trials: grid.Trials, Seed: grid.Scoring.Seed,
		Workload: fmt.Sprintf("one request at a time, %d output tokens, after a warm-up, in shuffled order", grid.OutputTokens),
	}}, err
}
