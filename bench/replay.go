package bench

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"math"
	"os/exec"
	"slices"
	"strings"
	"time"

	"rekindle/backend"
	"rekindle/backend/process"
	"rekindle/bench/rig"
)

// sizingSlack keeps a prompt that comes out a few tokens long within its context.
const sizingSlack = 16

// Replayed is the outcome of a Replay.
type Replayed struct {
	Rows          []Row
	Model, Engine string // the engine's version, if its replies give one
	Seed          uint64 // of the first prompt
}

// Replay measures the four states on a rig of its own, in front of one backend,
// and draws its progress. It returns what it has measured even with an error.
// A restored reply that differs from the memory hit's is an error.
func Replay(ctx context.Context, options rig.Options, plan Plan, progressTo io.Writer) (_ Replayed, err error) {
	if err := plan.Check(); err != nil {
		return Replayed{}, err
	}
	if len(options.Backends) != 1 || len(options.Backends[0].Command) == 0 {
		return Replayed{}, errors.New("replay starts and kills the engine, so it needs a [[backend]] with a command")
	}
	servers, err := rig.New(options)
	if err != nil {
		return Replayed{}, err
	}
	defer func() { err = errors.Join(err, servers.Close()) }()
	if _, err := exec.LookPath(servers.Backends[0].Command[0]); err != nil {
		return Replayed{}, fmt.Errorf("the backend's command: %w; install it, or give its full path", err)
	}

	client := NewClient(servers.URL, servers.APIKey)
	defer client.Close()
	return newReplay(plan, ownRig{servers, client}, client).measureAll(ctx, progressTo)
}

// target is the proxy that a replay measures.
type target interface {
	// launch readies it, and names the model if that is "".
	launch(ctx context.Context, persist bool, model *string) error
	// prepare sets a step's state up. If there can be no such trial, it says why.
	prepare(ctx context.Context, s step) (whyNot string, err error)
	// settle leaves no save pending to disturb the next request.
	settle(ctx context.Context) error
}

// ownRig is a proxy that the replay has to itself.
type ownRig struct {
	*rig.Rig
	client *Client
}

func (o ownRig) launch(ctx context.Context, persist bool, model *string) error {
	o.NoPersist = !persist
	err := o.Restart(ctx)
	if err == nil && *model == "" {
		*model = ChooseModel(ctx, o.client, o.Backends[0])
	}
	return err
}

func (o ownRig) prepare(ctx context.Context, s step) (whyNot string, err error) {
	if s.state != Warm {
		return "", nil
	}
	err = o.Forget(ctx)
	if refusal, ok := errors.AsType[*backend.StatusError](err); ok {
		return "the engine's memory cannot be emptied: " + refusal.Error(), nil
	}
	return "", err
}

func (o ownRig) settle(ctx context.Context) error { return o.Settle(ctx) }

func newReplay(plan Plan, on target, client *Client) *replay {
	client.IgnoreEOS = true
	return &replay{
		Plan: plan, target: on, client: client,
		trials: map[cell][]trial{}, memoryHits: map[uint64]string{}, unfit: map[int]string{}, skipped: map[cell]string{},
	}
}

func (r *replay) measureAll(ctx context.Context, progressTo io.Writer) (Replayed, error) {
	err := r.run(ctx, progressTo)
	if len(r.trials)+len(r.unfit) == 0 {
		return Replayed{}, err
	}
	return Replayed{r.rows(), r.Model, r.engine, r.firstSeed + 1}, cmp.Or(err, r.mismatch)
}

type replay struct {
	Plan
	target    target
	firstSeed uint64 // is added to each prompt's
	client    *Client
	sizer     *Sizer
	engine    string

	trials     map[cell][]trial
	memoryHits map[uint64]string // replies, by prompt
	unfit      map[int]string    // reasons, by context
	skipped    map[cell]string   // reasons
	mismatch   error             // the first
}

type trial struct {
	reply   Reply
	verdict rig.Request
	differs bool // from the memory hit's reply
}

func (t trial) restored() bool { return t.verdict.Source == "disk" }

func (r *replay) run(ctx context.Context, progressTo io.Writer) error {
	steps := r.steps()
	progress, total, rates := NewProgress(progressTo), len(steps), stepRates{}
	defer progress.Clear()
	for len(steps) > 0 {
		next, began := steps[0], time.Now()
		doing := r.describe(next)
		progress.ShowLeft(total-len(steps), total, doing, rates.estimate(steps))
		do := r.measure
		if next.isLaunch() {
			do = r.launch
		}
		if err := do(ctx, next); ctx.Err() != nil {
			return context.Cause(ctx)
		} else if err != nil {
			return fmt.Errorf("%s: %w", doing, err)
		}
		if r.unfit[next.context] == "" {
			rates.learn(next, time.Since(began))
		}
		steps = withoutIdleLaunches(slices.DeleteFunc(steps[1:], func(s step) bool { return r.unfit[s.context] != "" }))
	}
	return nil
}

func (r *replay) describe(s step) string {
	if _, running := r.target.(*live); running && s.isLaunch() {
		return "checking the proxy"
	}
	return s.String()
}

func withoutIdleLaunches(steps []step) []step {
	var kept []step
	for i, s := range steps {
		if !s.isLaunch() || i+1 < len(steps) && !steps[i+1].isLaunch() {
			kept = append(kept, s)
		}
	}
	return kept
}

func (r *replay) launch(ctx context.Context, s step) error {
	if err := r.target.launch(ctx, s.persist, &r.Model); err != nil || r.sizer != nil {
		return err
	}
	sizer, err := NewSizer(ctx, r.client, r.Model)
	if err != nil {
		return err
	}
	r.sizer = &sizer
	return r.target.settle(ctx)
}

// ChooseModel names the model that a backend's command serves. The server's list
// alone will not do: some list every model that they could load.
func ChooseModel(ctx context.Context, client *Client, b backend.Config) string {
	if len(b.Models) > 0 {
		return slices.Min(slices.Collect(maps.Keys(b.Models)))
	}
	listed, _ := client.Models(ctx) // the command may still say
	if at := slices.IndexFunc(listed, func(id string) bool { return slices.Contains(b.Command, id) }); at >= 0 {
		return listed[at]
	}
	command := process.Info{Args: b.Command}
	for _, flag := range []string{"--served-model-name", "--model"} {
		if name, ok := command.Option("", flag); ok {
			return name
		}
	}
	if len(listed) > 0 {
		return listed[0]
	}
	return "default"
}

// measure times one request, and leaves no save pending to disturb the next.
func (r *replay) measure(ctx context.Context, s step) error {
	if whyNot, err := r.target.prepare(ctx, s); whyNot != "" || err != nil {
		r.skipped[s.cell] = whyNot
		return err
	}
	tokens := s.context - r.MaxTokens - sizingSlack
	reply, err := r.client.Chat(ctx, Question(r.Model, r.sizer.Prompt(r.firstSeed+s.prompt, tokens), r.MaxTokens))
	switch {
	case s.state == Cold && TooLong(err):
		r.unfit[s.context] = "does not fit: " + refusalText(err)
		return nil
	case s.state == Cold && errors.Is(err, ErrNoToken):
		r.unfit[s.context] = err.Error()
		return r.target.settle(ctx)
	case err != nil:
		return err
	case s.state == Cold && reply.PromptTokens < tokens*3/4:
		r.unfit[s.context] = fmt.Sprintf("does not fit: the engine cut the prompt to %d tokens", reply.PromptTokens)
		return r.target.settle(ctx)
	}
	stats, err := r.client.Stats(ctx)
	if err != nil {
		return err
	}
	verdict, ok := stats.Find(reply.ID)
	if !ok {
		return fmt.Errorf("/stats has no record of request %q", reply.ID)
	}
	r.engine = reply.Fingerprint
	r.record(s, trial{reply: reply, verdict: verdict})
	return r.target.settle(ctx)
}

func (r *replay) record(s step, t trial) {
	want, known := r.memoryHits[s.prompt]
	if s.state == Prefix && !known {
		r.memoryHits[s.prompt] = t.reply.Text
	}
	t.differs = known && t.restored() && t.reply.Text != want
	if t.differs && r.mismatch == nil {
		r.mismatch = fmt.Errorf("%s: the restored reply %q differs from the memory hit's %q", s, t.reply.Text, want)
	}
	r.trials[s.cell] = append(r.trials[s.cell], t)
}

func (r *replay) rows() []Row {
	var rows []Row
	for _, persist := range r.Persist {
		for _, context := range r.Contexts {
			cold := summarizeRow(cell{context, Cold, persist}, r.trials[cell{context, Cold, persist}])
			for _, state := range States {
				if !slices.Contains(r.States, state) {
					continue
				}
				c := cell{context, state, persist}
				row := summarizeRow(c, r.trials[c])
				if row.Trials == 0 {
					row.Reason = r.whyNoTrials(c)
				} else if state != Cold {
					row.Speedup = math.Round(100*cold.TTFT.P50/row.TTFT.P50) / 100
				}
				rows = append(rows, row)
			}
		}
	}
	return rows
}

func (r *replay) whyNoTrials(c cell) string {
	switch {
	case r.unfit[c.context] != "":
		return r.unfit[c.context]
	case r.skipped[c] != "":
		return r.skipped[c]
	}
	return "the replay stopped early"
}

func summarizeRow(c cell, trials []trial) Row {
	row := Row{Context: c.context, State: c.state, Persist: c.persist, Trials: len(trials)}
	var ttft, gaps, restore []float64
	var states, sources []string
	identical := true
	for i, t := range trials {
		if i == 0 || t.reply.CachedTokens < row.CachedTokens {
			row.PromptTokens, row.CachedTokens = t.reply.PromptTokens, t.reply.CachedTokens
		}
		ttft = append(ttft, Millis(t.reply.TTFT))
		for _, gap := range t.reply.Gaps {
			gaps = append(gaps, Millis(gap))
		}
		states, sources = append(states, t.verdict.State), append(sources, t.verdict.Source)
		if t.restored() {
			restore = append(restore, t.verdict.Restore)
		}
		identical = identical && !t.differs
	}
	row.TTFT, row.ITL, row.Restore = Summarize(ttft), Summarize(gaps), Summarize(restore)
	row.Observed, row.Source = distinct(states), distinct(sources)
	if len(restore) > 0 && (c.state == Warm || c.state == Restart) {
		row.Identical = &identical
	}
	return row
}

func distinct(words []string) string {
	slices.Sort(words)
	return strings.Join(slices.Compact(words), "+")
}
