package sweep

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"

	"github.com/pelletier/go-toml/v2"

	"rekindle/backend"
	"rekindle/backend/tuning"
	"rekindle/bench"
)

// maxLeaders is the most configurations in a round of reruns.
const maxLeaders = 4

// Options say where a sweep runs.
type Options struct {
	Binary  string // the rekindle executable
	Dir     string // for its progress and the winner's config.toml
	Machine string // figures from another machine are not resumed
	Fresh   bool   // measure everything again
	// Progress is told of each step as it begins, and of the steps done and planned in this run.
	Progress func(done, total int, step string)
}

// Outcome is a finished sweep.
type Outcome struct {
	Ranking
	EngineVersions, Models []string
	ConfigPath             string // the winner's; "" if there is none
}

type runner struct {
	Options
	grid        *Grid
	journal     *journal
	keys        map[Config]string
	slotDir     string // absolute, as the winner's config.toml may be moved
	done, total int
	// startAgain starts a configuration's engine for a round of reruns, and adds its trials to d.
	startAgain func(c Config, round int, d *depthTrials) error
}

// Run measures what an earlier run in the same folder has not, in a shuffled
// order, and ranks the grid. A configuration that failed is tried again.
func Run(ctx context.Context, g *Grid, options Options) (Outcome, error) {
	r := &runner{Options: options, grid: g, keys: map[Config]string{}}
	r.startAgain = func(c Config, round int, d *depthTrials) error {
		s, err := r.open(ctx, c, round)
		if err == nil {
			defer s.close()
			_, err = s.coldTrials(ctx, g.Depths[0], d)
		}
		return err
	}
	if err := r.prepare(); err != nil {
		return Outcome{}, err
	}
	if _, err := r.rank(0); err != nil { // a wrong baseline is found before the work, not after it
		return Outcome{}, err
	}
	todo := slices.DeleteFunc(slices.Clone(g.configs), r.measured)
	rand.New(rand.NewPCG(g.Scoring.Seed, 1)).Shuffle(len(todo), func(i, j int) { todo[i], todo[j] = todo[j], todo[i] })
	r.total = len(todo)
	for _, c := range todo {
		r.begin("measuring " + c.String())
		if err := r.keep(ctx, c, r.measure(ctx, c)); err != nil {
			return Outcome{}, err
		}
	}
	if err := r.addPerplexities(ctx); err != nil {
		return Outcome{}, err
	}
	ranking, err := r.settle(ctx)
	if err != nil {
		return Outcome{}, err
	}
	return r.finish(ranking)
}

func (r *runner) prepare() (err error) {
	if r.slotDir, err = filepath.Abs(filepath.Join(r.Dir, "slots")); err != nil {
		return err
	}
	if err := os.MkdirAll(r.Dir, 0o755); err != nil {
		return err
	}
	g := r.grid
	for c, setup := range g.setups {
		r.keys[c] = keyOf(c, setup, g.env, r.stamps(c), g.Engine.Kind, g.Depths, g.Trials, g.OutputTokens, g.Scoring.Seed, g.Text, r.Machine)
	}
	r.journal, err = openJournal(filepath.Join(r.Dir, "progress.json"), r.Fresh)
	return err
}

// stamps change with the model's files and the engine's program.
func (r *runner) stamps(c Config) string {
	setup := r.grid.setups[c]
	program := setup.Program
	if config, err := r.grid.Engine.Backend(setup); err == nil && program == "" && config.Command[0] != "rekindle" {
		program = config.Command[0]
	}
	if path, err := exec.LookPath(program); err == nil {
		return stamp(setup.Model) + stamp(path)
	}
	return stamp(setup.Model)
}

func (r *runner) backend(c Config) (backend.Config, error) {
	setup := r.grid.setups[c]
	setup.SlotDir = r.slotDir
	config, err := r.grid.Engine.Backend(setup)
	if err == nil {
		config.Command = r.complete(config.Command)
	}
	return config, err
}

// complete makes a command run as it stands, also from the winner's config.toml.
func (r *runner) complete(command []string) []string {
	if command[0] == "rekindle" {
		command[0] = r.Binary
	}
	if len(r.grid.env) == 0 {
		return command
	}
	return slices.Concat([]string{"env"}, r.grid.env, command)
}

func (r *runner) measurement(c Config) *measurement { return r.journal.Measurements[r.keys[c]] }

func (r *runner) measured(c Config) bool {
	m := r.measurement(c)
	return m != nil && m.Error == ""
}

func (r *runner) begin(step string) {
	r.Progress(r.done, r.total, step)
	r.done++
}

// keep saves a measurement, unless an interruption cut it short.
func (r *runner) keep(ctx context.Context, c Config, m *measurement) error {
	if ctx.Err() != nil {
		return errors.New("the sweep was interrupted; run the same command to resume it")
	}
	r.journal.Measurements[r.keys[c]] = m
	return r.journal.save()
}

func (r *runner) measure(ctx context.Context, c Config) *measurement {
	m := &measurement{Depths: map[int]*depthTrials{}}
	depths := slices.DeleteFunc(slices.Clone(r.grid.Depths), func(depth int) bool { return !r.grid.fits(c, depth) })
	if len(depths) == 0 {
		return m
	}
	s, err := r.open(ctx, c, 0)
	if err != nil {
		m.Error = err.Error()
		return m
	}
	defer s.close()
	m.Engine = s.version
	if ask := r.grid.Engine.AskPerplexity; ask != nil && r.grid.Text != "" {
		server := backend.NewClient(s.rig.Backends[0].URL, "")
		defer server.Close()
		scoring, cancel := context.WithTimeout(ctx, r.grid.Timeout)
		defer cancel()
		m.setPerplexity(ask(scoring, server, s.model, r.grid.Text))
	}
	prompts := map[int][]string{}
	for _, depth := range depths {
		d := &depthTrials{}
		m.Depths[depth] = d
		if prompts[depth], err = s.coldTrials(ctx, depth, d); err != nil {
			d.Error = err.Error()
		}
	}
	if !slices.ContainsFunc(depths, func(depth int) bool { return len(prompts[depth]) > 0 }) {
		m.Error = m.Depths[depths[0]].Error
	} else if err := s.restartTrials(ctx, m, prompts); err != nil {
		for _, d := range m.Depths {
			d.Warnings = append(d.Warnings, "the restart failed: "+err.Error())
		}
	}
	return m
}

func (m *measurement) setPerplexity(ppl float64, err error) {
	if err == nil && !(ppl >= 1 && ppl <= math.MaxFloat64) {
		err = fmt.Errorf("the engine gave %v", ppl)
	}
	if m.PPL, m.PPLError = round(ppl, 4), ""; err != nil {
		m.PPL, m.PPLError = 0, err.Error()
	}
}

// addPerplexities runs the engine's perplexity command for the configurations that lack the figure.
func (r *runner) addPerplexities(ctx context.Context) error {
	g := r.grid
	if g.Engine.PerplexityCommand == nil || g.Text == "" {
		return nil
	}
	textPath := filepath.Join(r.Dir, "scored-text.txt")
	if err := os.WriteFile(textPath, []byte(g.Text), 0o600); err != nil {
		return err
	}
	todo := slices.DeleteFunc(slices.Clone(g.configs), func(c Config) bool {
		m := r.measurement(c)
		return m.Error != "" || len(m.Depths) == 0 || m.PPL > 0
	})
	r.done, r.total = 0, len(todo)
	for _, c := range todo {
		r.begin("perplexity of " + c.String())
		m, command := r.measurement(c), r.complete(g.Engine.PerplexityCommand(g.setups[c], textPath))
		key := keyOf(g.Engine.PerplexityCommand(g.setups[c], ""), g.env, r.stamps(c), g.Text)
		if m.PPL, m.PPLError = r.journal.Perplexities[key], ""; m.PPL == 0 {
			scoring, cancel := context.WithTimeout(ctx, g.Timeout)
			m.setPerplexity(tuning.RunPerplexity(scoring, command, filepath.Join(r.Dir, "perplexity.log")))
			cancel()
			r.journal.Perplexities[key] = m.PPL
		}
		if err := r.keep(ctx, c, m); err != nil {
			return err
		}
	}
	return nil
}

// settle reruns the leaders, a start of each in turn, until the lead is clear or the rounds are spent.
// However wide the gap, the first pass alone is never enough: the machine may have been busy for a part of it.
func (r *runner) settle(ctx context.Context) (Ranking, error) {
	ranking, err := r.rank(0)
	before := ranking.Confidence
	var leaders []Config
	for round := 1; err == nil && round <= r.grid.Reruns && (ranking.Confidence.Verdict == Tie || ranking.Confidence.Verdict == Unconfirmed); round++ {
		// They stay the same until they can be compared. The order turns round, so that a steady drift favours none.
		if round == 1 || round > minRounds {
			leaders = leadersOf(ranking, round == 1)
		}
		if slices.SortFunc(leaders, func(a, b Config) int { return cmp.Compare(a.String(), b.String()) }); round%2 == 1 {
			slices.Reverse(leaders)
		}
		r.done, r.total = 0, len(leaders)
		for _, c := range leaders {
			if m := r.measurement(c); m.Rounds < round {
				r.begin(fmt.Sprintf("rerunning the leaders, round %d of at most %d: %s", round, r.grid.Reruns, c))
				if err := r.keep(ctx, c, r.rerun(c, round)); err != nil {
					return Ranking{}, err
				}
			}
		}
		ranking, err = r.rank(round)
		ranking.Before, ranking.Reruns = &before, round
	}
	return ranking, err
}

// leadersOf takes the best rows at first, and later the best two and those that tie with the first.
func leadersOf(ranking Ranking, firstRound bool) (leaders []Config) {
	for i, row := range ranking.Rows {
		if row.scored() && len(leaders) < maxLeaders && (firstRound || i < 2 || slices.Contains(ranking.Confidence.TiedWith, row.Config)) {
			leaders = append(leaders, row.Config)
		}
	}
	return leaders
}

func (r *runner) rerun(c Config, round int) *measurement {
	m := r.measurement(c)
	m.Rounds = round
	d := m.Depths[r.grid.Depths[0]]
	if err := r.startAgain(c, round, d); err != nil {
		d.Warnings = append(d.Warnings, fmt.Sprintf("rerun %d failed: %v", round, err))
	}
	return m
}

// rank ranks the trials up to a round.
func (r *runner) rank(round int) (Ranking, error) {
	var depths []Depth
	for i, tokens := range r.grid.Depths {
		depth := Depth{Tokens: tokens}
		for _, c := range r.grid.configs {
			if r.grid.fits(c, tokens) {
				depth.Rows = append(depth.Rows, r.measurement(c).row(c, tokens, round))
			} else if i == 0 {
				depth.Rows = append(depth.Rows, Row{Config: c, Error: fmt.Sprintf("a prompt of %d tokens and its reply do not fit the context", tokens)})
			}
		}
		depths = append(depths, depth)
	}
	return Rank(depths, r.grid.Scoring)
}

func (m *measurement) row(c Config, depth, round int) Row {
	if m == nil {
		return Row{Config: c, Error: "not measured"}
	}
	d := m.Depths[depth]
	if d == nil || len(d.Cold) == 0 || d.Error != "" {
		return Row{Config: c, Error: cmp.Or(cmp.Or(d, &depthTrials{}).Error, m.Error, "not measured")}
	}
	row := Row{
		Config: c, Rejected: d.Rejected, PPL: m.PPL, KVBytes: d.KVBytes, Warnings: slices.Clone(d.Warnings),
		PrefixTTFT: bench.Summarize(d.Prefix).P50, RestartTTFT: bench.Summarize(d.Restart).P50,
	}
	row.setTrials(slices.DeleteFunc(slices.Clone(d.Cold), func(t trial) bool { return t.Round > round }))
	if m.PPLError != "" {
		row.Warnings = append(row.Warnings, "perplexity failed: "+m.PPLError)
	}
	return row
}

func (r *runner) finish(ranking Ranking) (Outcome, error) {
	versions, models := map[string]bool{}, map[string]bool{}
	for c, setup := range r.grid.setups {
		versions[r.measurement(c).Engine], models[filepath.Base(setup.Model)] = true, true
	}
	delete(versions, "")
	out := Outcome{Ranking: ranking, EngineVersions: slices.Sorted(maps.Keys(versions)), Models: slices.Sorted(maps.Keys(models))}
	if ranking.Best == nil {
		return out, nil
	}
	path := filepath.Join(r.Dir, "config.toml")
	err := r.writeConfig(*ranking.Best, path)
	if err == nil {
		out.ConfigPath = path
	}
	return out, err
}

const winnerHeading = "# Written by rekindle sweep, which replaces it. Copy it before you edit it.\n"

// writeConfig writes a file for `rekindle serve`. It replaces only a file of its own.
func (r *runner) writeConfig(c Config, path string) error {
	if old, err := os.ReadFile(path); err == nil && !bytes.HasPrefix(old, []byte(winnerHeading)) {
		return fmt.Errorf("%s is not the sweep's own, so the winner was not written; move it and run the same command again", path)
	}
	config, err := r.backend(c)
	if err != nil {
		return err
	}
	if config.SlotDir != "" {
		if err := os.MkdirAll(config.SlotDir, 0o700); err != nil {
			return err
		}
	}
	text, err := toml.Marshal(map[string]any{"backend": []backend.Config{config}})
	if err != nil {
		return err
	}
	return os.WriteFile(path, fmt.Appendf(nil, "%s# The winner: %q\n\n%s", winnerHeading, c, text), 0o600)
}
