//go:build e2e

package overhead

import (
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/tidwall/gjson"

	"rekindle/backend"
	"rekindle/backend/enginetest"
	"rekindle/bench"
	"rekindle/bench/rig"
)

// BenchmarkBesideASave times other requests while the stub's plugin saves 1 GiB into an empty store, and then
// into a full one. The others go to the stub, which answers right after its lookup, and to a real engine.
func BenchmarkBesideASave(b *testing.B) {
	address, _ := freeAddress(b)
	r := startRig(b, rig.Options{
		Timeout:  time.Minute,
		Settings: fields{"cache": fields{"max_size": "1280MiB"}},
		Backends: []backend.Config{
			{URL: "http://" + address, Kind: stubKind, Command: []string{"env", stubVariable + "=" + address, self(b)}},
			enginetest.LlamaCpp(b, "dense-a.gguf", "--alias", "real"),
		},
	})
	for start := time.Now(); len(gjson.GetBytes(stats(b, r).Raw, "backends.#(ready==true)#").Array()) < 2; time.Sleep(100 * time.Millisecond) {
		if time.Since(start) > r.Timeout {
			b.Fatalf("an engine is not ready:\n%s", r.Log())
		}
	}
	to := rigContender("rekindle", r)
	for _, engine := range []string{"stub", "real"} {
		b.Run(engine, func(b *testing.B) { compareWithIdle(b, r, to, engine) })
	}
}

func compareWithIdle(b *testing.B, r *rig.Rig, to contender, engine string) {
	const rounds = 3
	phases, before := []string{"idle", "saving", "evicting"}, stats(b, r)
	ttfts := make([][][]float64, len(phases)) // by phase and round
	for range rounds {
		for phase := range phases {
			ttfts[phase] = append(ttfts[phase], timeOthers(b, to, engine, phase > 0))
			must(b, r.Settle(b.Context()))
		}
		_, err := backend.NewClient(r.URL, "").Post(b.Context(), "/admin/cache/purge", []byte("{}"))
		must(b, err)
		time.Sleep(time.Second) // for the file system to free the space
	}
	after, evicted := stats(b, r), func(s rig.Stats) int64 { return gjson.GetBytes(s.Raw, "cache.blocks_evicted").Int() }
	if after.Cache.BytesWritten-before.Cache.BytesWritten < 2*rounds<<30 || evicted(after) == evicted(before) {
		b.Fatalf("the store did not save and evict: %s", gjson.GetBytes(after.Raw, "cache"))
	}
	for phase, doing := range phases {
		all := slices.Concat(ttfts[phase]...)
		b.Logf("%-8s %5d requests, p50 %.2f ms, p99 %.2f ms, p99 %s × idle",
			doing, len(all), quantile(all, 0.5), quantile(all, 0.99), spread(ratios(p99s(ttfts[phase]), p99s(ttfts[0]))))
	}
	b.ReportMetric(0, "ns/op")
}

func stats(b *testing.B, r *rig.Rig) rig.Stats {
	s, err := r.Stats(b.Context())
	must(b, err)
	return s
}

func p99s(rounds [][]float64) (each []float64) {
	for _, samples := range rounds {
		each = append(each, quantile(samples, 0.99))
	}
	return each
}

// timeOthers returns the milliseconds to each first token, for as long as a save takes, or an idle spell.
func timeOthers(b *testing.B, to contender, model string, save bool) (ttfts []float64) {
	ended := make(chan error, 1)
	go func() { ended <- keepBusy(to, save) }()
	c, err := dial(to.address)
	must(b, err)
	defer c.Close()
	for len(ended) == 0 {
		ttft, err := c.stream(newRequest("", model, newQuestion()), ignoreToken)
		must(b, err)
		ttfts = append(ttfts, bench.Millis(ttft))
		time.Sleep(5 * time.Millisecond)
	}
	must(b, <-ended)
	return ttfts
}

func keepBusy(to contender, save bool) error {
	if !save {
		time.Sleep(4 * time.Second)
		return nil
	}
	c, err := dial(to.address)
	if err != nil {
		return err
	}
	defer c.Close()
	_, err = c.stream(newRequest("?save=1024", "stub", prompt(100)), ignoreToken)
	return err
}

// newQuestion is 256 known tokens of the tiny model and 16 new ones.
func newQuestion() []map[string]string {
	text := strings.Repeat(" ab cd", 128)
	for range 16 {
		text += string([]byte{' ', 'a' + byte(rand.IntN(26)), 'a' + byte(rand.IntN(26))})
	}
	return []map[string]string{{"role": "user", "content": text}}
}
