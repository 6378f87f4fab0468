package main

import (
	"cmp"
	"fmt"

	"github.com/spf13/cobra"

	"rekindle/bench"
	"rekindle/bench/fleet"
	"rekindle/bench/report"
)

const fleetFlagNames = "replicas capacity store prefill-rate restore-rate decode-rate"

// fleetFlags are replay's flags for simulating several engines behind the router.
type fleetFlags struct {
	replicas []int
	store    string
	model    fleet.Model
}

func (f *fleetFlags) addTo(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.IntSliceVar(&f.replicas, "replicas", nil, "with --simulate: route among `N` engines, each with one --capacity of memory (default 1M); 8,16 gives two fleets")
	flags.StringVar(&f.store, "store", "", "with --replicas: `TOKENS` in a store that all engines restore from (default: no store)")
	flags.Float64Var(&f.model.Prefill, "prefill-rate", 15_000, "with --replicas: `TOKENS` that an engine prefills a second")
	flags.Float64Var(&f.model.Restore, "restore-rate", 100_000, "with --replicas: `TOKENS` that an engine restores a second")
	flags.Float64Var(&f.model.Decode, "decode-rate", 40, "with --replicas: `TOKENS` a second in each reply")
}

func checkRate(flag string, rate float64) error {
	if inRange := rate >= 1 && rate <= 1e12; !inRange {
		return fmt.Errorf("--%s is %v; give at least 1 token a second", flag, rate)
	}
	return nil
}

func oneCapacity(flag, text string) (int64, error) {
	capacities, err := parseCapacities(text, 0)
	if err != nil || len(capacities) != 1 {
		return 0, fmt.Errorf("--%s is %q; with --replicas, give one number of tokens, such as 500k or 4M", flag, text)
	}
	return capacities[0], nil
}

func (f *replayFlags) fleetModel(cmd *cobra.Command) (m fleet.Model, err error) {
	const maxFleets = 16
	m = f.fleet.model
	m.Memory, m.Speed = 1e6, f.trace.play.Speed
	for _, n := range f.fleet.replicas {
		if n < 1 || n > fleet.MaxReplicas || len(f.fleet.replicas) > maxFleets {
			return m, fmt.Errorf("--replicas is %v; give up to %d sizes of 1 to %d", f.fleet.replicas, maxFleets, fleet.MaxReplicas)
		}
	}
	if cmd.Flags().Changed("capacity") {
		m.Memory, err = oneCapacity("capacity", f.trace.capacities)
	}
	if err == nil && f.fleet.store != "" && f.fleet.store != "0" {
		m.Store, err = oneCapacity("store", f.fleet.store)
	}
	return m, cmp.Or(err, checkRate("prefill-rate", m.Prefill), checkRate("restore-rate", m.Restore), checkRate("decode-rate", m.Decode))
}

func (f *replayFlags) simulateFleet(cmd *cobra.Command) (report.Report, error) {
	model, err := f.fleetModel(cmd)
	if err != nil {
		return nil, err
	}
	progress := bench.NewProgress(cmd.ErrOrStderr())
	defer progress.Clear()
	file := f.trace.file
	file.Progress = func(percent int) { progress.Show(percent, 100, "simulating") }
	result, err := fleet.Run(cmd.Context(), file.Requests(), model, f.fleet.replicas)
	if err != nil {
		return nil, err
	}
	method := report.Method{Machine: report.Machine(cmd.Context()), Engine: "none (simulated)", Workload: f.trace.name()}
	return &report.Fleet{Result: result, Method: method}, nil
}
