// Package rigtest has what the tests and the benchmarks on real engines share.
package rigtest

import (
	"cmp"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/sashabaranov/go-openai"
	"github.com/tidwall/gjson"

	"rekindle/backend"
	"rekindle/bench"
	"rekindle/bench/rig"
)

// Binary is the rekindle executable, built once for all tests.
var Binary string

// Main is a package's TestMain.
func Main(m *testing.M) {
	flag.StringVar(&Binary, "binary", "", "the rekindle `executable` to test, in place of a fresh build")
	if flag.Parse(); Binary != "" {
		m.Run()
	} else if err := buildAndRun(m); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func buildAndRun(m *testing.M) error {
	dir, err := os.MkdirTemp("", "rekindle-e2e-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	Binary = filepath.Join(dir, "rekindle")
	if out, err := exec.Command("go", "build", "-o", Binary, "rekindle/cmd/rekindle").CombinedOutput(); err != nil {
		return fmt.Errorf("go build: %w\n%s", err, out)
	}
	m.Run() // the test binary exits with its result
	return nil
}

// Start runs a rig until the test ends, and prints the proxy's log if the test fails.
func Start(t testing.TB, options rig.Options) *rig.Rig {
	t.Helper()
	options.Binary = cmp.Or(options.Binary, Binary)
	if options.Timeout == 0 {
		options.Timeout = 5 * time.Minute
	}
	r, err := rig.New(options)
	Must(t, err)
	t.Cleanup(func() {
		if t.Failed() {
			t.Logf("the proxy's log:\n%s", r.Log())
		}
		if err := r.Close(); err != nil {
			t.Error(err)
		}
	})
	Must(t, r.Launch(t.Context()))
	return r
}

// Must ends the test on an error.
func Must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Until waits for something that must happen.
func Until(t testing.TB, happened func() bool) {
	for deadline := time.Now().Add(2 * time.Minute); !happened() && t.Context().Err() == nil; time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Error("gave up waiting")
			return
		}
	}
}

// SettledStats reads /stats once no save is pending.
func SettledStats(t testing.TB, r *rig.Rig) rig.Stats {
	t.Helper()
	Must(t, r.Settle(t.Context()))
	stats, err := r.Stats(t.Context())
	Must(t, err)
	return stats
}

// TinyText is n tokens of the tiny models' vocabulary.
func TinyText(seed uint64, n int) string {
	random := rand.New(rand.NewPCG(seed, 1))
	var text strings.Builder
	for range n {
		text.Write([]byte{' ', byte('a' + random.IntN(26)), byte('a' + random.IntN(26))})
	}
	return text.String()
}

// AskSettled also returns the proxy's record, once the request's save is committed.
func AskSettled(b *testing.B, r *rig.Rig, client *bench.Client, request openai.ChatCompletionRequest) (bench.Reply, rig.Request) {
	b.Helper()
	reply, err := client.Chat(b.Context(), request)
	Must(b, err)
	record, _ := SettledStats(b, r).Find(reply.ID)
	return reply, record
}

// MetricOf reads a figure of an engine that has --metrics.
func MetricOf(t testing.TB, engine *backend.Client, name string) float64 {
	t.Helper()
	metrics, err := engine.Get(t.Context(), "/metrics")
	Must(t, err)
	_, rest, _ := strings.Cut(string(metrics), "\nllamacpp:"+name+" ")
	text, _, _ := strings.Cut(rest, "\n")
	value, err := strconv.ParseFloat(text, 64)
	Must(t, err)
	return value
}

// ComputedBy counts, once it is idle, every prompt token that an engine has computed for anyone.
func ComputedBy(t testing.TB, engine *backend.Client) int {
	t.Helper()
	Until(t, func() bool {
		slots, err := engine.Get(t.Context(), "/slots")
		return err == nil && !gjson.GetBytes(slots, "#(is_processing==true)").Exists()
	})
	return int(MetricOf(t, engine, "prompt_tokens_total"))
}
