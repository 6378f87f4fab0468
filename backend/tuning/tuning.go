// Package tuning is the seam between the configuration sweep and an engine.
// Each engine's tune folder turns a setup into that engine's own flags.
//
// Invariant: every engine measures perplexity in one way. The text is cut into
// windows of Window tokens, and the second half of each is scored, with the
// setup's KV type in effect.
package tuning

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"regexp"
	"strconv"
	"strings"

	"rekindle/backend"
	"rekindle/backend/process"
)

// Window is the number of tokens in a window of the perplexity text.
const Window = 256

// Port is where a tuned engine listens, unless the rig moves it.
const Port = "8000"

// URL is the address of a tuned engine.
const URL = "http://127.0.0.1:" + Port

// Setup is one configuration of an engine.
type Setup struct {
	Program string // the server, or the Python that has it; "" is the one on the PATH
	Model   string
	Context int
	KV      KV
	Flags   []string
	SlotDir string // for an engine that hands its KV over in files
}

// KV is the precision of the keys and of the values, in bits.
type KV struct{ K, V int }

var kvLabel = regexp.MustCompile(`^k(\d{1,2})v(\d{1,2})$`)

// ParseKV reads a label such as "k8v8".
func ParseKV(label string) (KV, error) {
	m := kvLabel.FindStringSubmatch(strings.ToLower(strings.TrimSpace(label)))
	if m == nil {
		return KV{}, fmt.Errorf("%q is no KV type; give the bits of keys and values, such as k16v16 or k8v8", label)
	}
	k, _ := strconv.Atoi(m[1]) // digits
	v, _ := strconv.Atoi(m[2])
	return KV{k, v}, nil
}

func (kv KV) String() string { return fmt.Sprintf("k%dv%d", kv.K, kv.V) }

// Engine tunes one kind of engine. It has one of the two ways to measure perplexity.
type Engine struct {
	Kind string
	// Backend fails for a setup that the engine cannot express.
	Backend func(Setup) (backend.Config, error)

	// AskPerplexity asks the running server.
	AskPerplexity func(ctx context.Context, server *backend.Client, model, text string) (float64, error)
	// PerplexityCommand is run once the server has stopped, so that the model is in memory
	// only once. Setups with equal commands share one run. It prints "PPL = " and the figure.
	PerplexityCommand func(s Setup, textPath string) []string
}

var printedPerplexity = regexp.MustCompile(`PPL = ([0-9.]+(?:e\+?\d+)?)`)

// RunPerplexity runs a PerplexityCommand, with its output in a log file.
// llama-perplexity may exit before its logging thread has printed the figure, and is then run again.
func RunPerplexity(ctx context.Context, command []string, logPath string) (perplexity float64, err error) {
	const attempts = 10
	for range attempts {
		perplexity, err = runPerplexity(ctx, command, logPath)
		if err == nil || !strings.Contains(err.Error(), "(exit status 0)") {
			break
		}
	}
	return perplexity, err
}

func runPerplexity(ctx context.Context, command []string, logPath string) (float64, error) {
	if err := os.WriteFile(logPath, nil, 0o600); err != nil {
		return 0, err
	}
	p, err := process.Start(process.Spec{Command: command, LogPath: logPath})
	if err != nil {
		return 0, err
	}
	defer p.Kill()
	select {
	case <-ctx.Done():
		return 0, context.Cause(ctx)
	case <-p.Done():
	}
	log, err := os.ReadFile(logPath)
	if err != nil {
		return 0, err
	}
	m := printedPerplexity.FindSubmatch(log)
	if m == nil {
		if bytes.Contains(log, []byte("you need at least")) {
			return 0, ErrShortText
		}
		return 0, p.Err()
	}
	return strconv.ParseFloat(string(m[1]), 64)
}

// ErrShortText is a perplexity text that does not fill two windows.
var ErrShortText = fmt.Errorf("the text is too short: you need at least %d tokens", 2*Window)

// Launcher is the start of a command that runs an engine under rekindle's plugin.
func Launcher(kind, python string) []string {
	if python == "" {
		return []string{"rekindle", "engine", kind, "--"}
	}
	return []string{"rekindle", "engine", kind, "--python", python, "--"}
}
