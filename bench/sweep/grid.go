package sweep

import (
	"bytes"
	"cmp"
	_ "embed"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/pelletier/go-toml/v2"

	"rekindle/backend/tuning"
)

const (
	maxConfigs = 1024
	minDepth   = 64
	gridHint   = "a grid needs engine, contexts and a [quant] table; see `rekindle sweep --help`"
)

//go:embed perplexity.txt
var builtInText string

// Grid is a sweep's plan, checked.
type Grid struct {
	Engine  tuning.Engine
	Scoring Scoring

	Depths       []int // the first decides the ranking
	Trials       int
	OutputTokens int
	Reruns       int           // the most rounds in which the leaders are rerun
	Timeout      time.Duration // of each start of the engine, and of each request
	Text         string        // for perplexity; "" measures none

	env     []string // NAME=value
	configs []Config
	setups  map[Config]tuning.Setup
}

// gridFile is a grid as it is written.
type gridFile struct {
	Engine   string         `toml:"engine"`
	Program  string         `toml:"program"`
	Flags    any            `toml:"flags"`
	Env      map[string]any `toml:"env"`
	Contexts any            `toml:"contexts"`
	KV       any            `toml:"kv"`
	Quant    map[string]any `toml:"quant"`
	Regime   map[string]any `toml:"regime"`

	Depths       any    `toml:"depths"`
	Trials       int    `toml:"trials"`
	OutputTokens int    `toml:"output_tokens"`
	Reruns       int    `toml:"reruns"`
	Timeout      string `toml:"timeout"`
	Perplexity   any    `toml:"perplexity"`
	Profile      string `toml:"profile"`
	Baseline     string `toml:"baseline"`
	Seed         uint64 `toml:"seed"`
}

// ReadGrid reads a grid file. Paths in it are relative to its folder.
func ReadGrid(path string, engines []tuning.Engine) (*Grid, error) {
	text, err := readText(path)
	if err != nil {
		return nil, err
	}
	f := gridFile{KV: "k16v16", Trials: 5, OutputTokens: 128, Reruns: defaultReruns, Timeout: "15m", Perplexity: true, Seed: 1}
	if err := toml.NewDecoder(bytes.NewReader(text)).DisallowUnknownFields().Decode(&f); err != nil {
		return nil, fmt.Errorf("%s: %w", path, explainTOML(err))
	}
	dir, err := filepath.Abs(filepath.Dir(path))
	if err != nil {
		return nil, err
	}
	g := &Grid{Trials: f.Trials, OutputTokens: f.OutputTokens, Reruns: f.Reruns, setups: map[Config]tuning.Setup{}}
	if err := cmp.Or(g.setMethod(f, engines), g.setText(f.Perplexity, dir), g.setConfigs(f, dir)); err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return g, nil
}

func explainTOML(err error) error {
	if unknown, ok := errors.AsType[*toml.StrictMissingError](err); ok {
		line, _ := unknown.Errors[0].Position()
		return fmt.Errorf("line %d: there is no setting %q; %s", line, strings.Join(unknown.Errors[0].Key(), "."), gridHint)
	}
	if fault, ok := errors.AsType[*toml.DecodeError](err); ok {
		line, _ := fault.Position()
		message, _, wrongType := strings.Cut(strings.TrimPrefix(fault.Error(), "toml: "), " into ")
		if wrongType { // the rest speaks of Go's types
			message += " here; write numbers without quotes, text in quotes, and quant, regime and env as tables"
		}
		return fmt.Errorf("line %d: %s", line, message)
	}
	return err
}

func (g *Grid) setMethod(f gridFile, engines []tuning.Engine) (err error) {
	var kinds []string
	for _, engine := range engines {
		if kinds = append(kinds, engine.Kind); strings.EqualFold(engine.Kind, strings.ReplaceAll(f.Engine, ".", "")) {
			g.Engine = engine
		}
	}
	switch g.Timeout, err = time.ParseDuration(f.Timeout); {
	case g.Engine.Kind == "":
		return fmt.Errorf("engine is %q; give one of %s", f.Engine, strings.Join(kinds, ", "))
	case err != nil || g.Timeout <= 0:
		return fmt.Errorf(`timeout is %q; give a time such as "15m"`, f.Timeout)
	case f.Trials < 1 || f.Trials > 1000:
		return fmt.Errorf("trials is %d; give 1 to 1000", f.Trials)
	case f.OutputTokens < 2 || f.OutputTokens > maxCount:
		return fmt.Errorf("output_tokens is %d; give 2 to %d", f.OutputTokens, maxCount)
	case f.Reruns < 0 || f.Reruns > 100:
		return fmt.Errorf("reruns is %d; give 0 to 100", f.Reruns)
	}
	for _, name := range slices.Sorted(maps.Keys(f.Env)) {
		g.env = append(g.env, fmt.Sprint(name, "=", f.Env[name]))
	}
	g.Scoring = Scoring{Baseline: f.Baseline, Seed: f.Seed}
	g.Scoring.Profile, err = ProfileNamed(f.Profile)
	return err
}

func (g *Grid) setText(setting any, dir string) error {
	switch setting := setting.(type) {
	case bool:
		if setting {
			g.Text = builtInText
		}
		return nil
	case string:
		text, err := readText(locate(setting, dir))
		if g.Text = string(text); err == nil && strings.TrimSpace(g.Text) == "" {
			err = fmt.Errorf("%s is empty", setting)
		}
		if err != nil {
			return fmt.Errorf("perplexity: %w", err)
		}
		return nil
	}
	return errors.New("perplexity must be true, false or the path of a text file")
}

func (g *Grid) setConfigs(f gridFile, dir string) error {
	contexts, err := counts("contexts", f.Contexts)
	if err != nil {
		return err
	}
	var kvs []tuning.KV
	for _, name := range list(f.KV) {
		kv, err := tuning.ParseKV(name)
		if err != nil {
			return fmt.Errorf("kv: %w", err)
		}
		if !slices.Contains(kvs, kv) {
			kvs = append(kvs, kv)
		}
	}
	if len(f.Regime) == 0 {
		f.Regime = map[string]any{"default": nil}
	}
	if size := len(f.Quant) * len(contexts) * len(kvs) * len(f.Regime); size == 0 {
		return errors.New("there is no configuration to measure; " + gridHint)
	} else if size > maxConfigs {
		return fmt.Errorf("%d configurations are over the limit of %d; split the grid", size, maxConfigs)
	}
	for _, quant := range slices.Sorted(maps.Keys(f.Quant)) {
		model := list(f.Quant[quant])
		if _, dotted := f.Quant[quant].(map[string]any); dotted || len(model) == 0 || model[0] == "" {
			return fmt.Errorf("quant.%s must be a model, or a list of a model and its flags; quote a label that has a dot", quant)
		}
		for _, regime := range slices.Sorted(maps.Keys(f.Regime)) {
			if _, dotted := f.Regime[regime].(map[string]any); dotted {
				return fmt.Errorf("regime.%s must be a list of flags; quote a label that has a dot", regime)
			}
			for _, context := range contexts {
				for _, kv := range kvs {
					c := Config{quant, context, kv.String(), regime}
					g.configs, g.setups[c] = append(g.configs, c), tuning.Setup{
						Program: locateProgram(f.Program, dir), Model: locate(model[0], dir), Context: context, KV: kv,
						Flags: slices.Concat(flags(f.Flags), model[1:], flags(f.Regime[regime])),
					}
				}
			}
		}
	}
	return g.setDepths(f.Depths, slices.Min(contexts))
}

func (g *Grid) setDepths(setting any, smallestContext int) (err error) {
	if g.Depths, err = counts("depths", setting); err != nil {
		return err
	}
	if len(g.Depths) == 0 {
		g.Depths = []int{min(1024, smallestContext/2)}
	}
	if slices.Min(g.Depths) < minDepth {
		return fmt.Errorf("a depth of %d tokens is too short a prompt; give depths of at least %d", slices.Min(g.Depths), minDepth)
	}
	if !slices.ContainsFunc(g.configs, func(c Config) bool { return g.fits(c, g.Depths[0]) }) {
		return fmt.Errorf("the first depth, %d, and %d output_tokens fit none of the contexts; lower one of them", g.Depths[0], g.OutputTokens)
	}
	return nil
}

// fits leaves room for a prompt that comes out a little long.
func (g *Grid) fits(c Config, depth int) bool {
	const slack = 16
	return depth+g.OutputTokens+slack <= c.Ctx
}

// list reads a value, or a list of them, as text.
func list(setting any) []string {
	items, isList := setting.([]any)
	if !isList && setting != nil {
		items = []any{setting}
	}
	var texts []string
	for _, item := range items {
		texts = append(texts, fmt.Sprint(item))
	}
	return texts
}

// flags reads a list of arguments, or one line of them.
func flags(setting any) []string {
	if line, ok := setting.(string); ok {
		return strings.Fields(line)
	}
	return list(setting)
}

func counts(key string, setting any) ([]int, error) {
	var values []int
	for _, text := range list(setting) {
		n, err := parseCount(text)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", key, err)
		}
		if !slices.Contains(values, n) {
			values = append(values, n)
		}
	}
	return values, nil
}

// locate makes a path absolute. What is not there is left alone: it may be a model's name.
func locate(path, dir string) string {
	if home, err := os.UserHomeDir(); err == nil && strings.HasPrefix(path, "~/") {
		return filepath.Join(home, path[2:])
	}
	if _, err := os.Stat(filepath.Join(dir, path)); err == nil && !filepath.IsAbs(path) {
		return filepath.Join(dir, path)
	}
	return path
}

// locateProgram leaves a bare name to the PATH.
func locateProgram(program, dir string) string {
	if !strings.ContainsRune(program, filepath.Separator) {
		return program
	}
	return locate(program, dir)
}
