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
	phases, engines := []string{"idle", "saving", "evicting"}, []string{"stub", "real"}
	var ttfts [3][2][][]float64 // by phase, engine and round
	for range 3 {
		for phase := range phases {
			for engine, samples := range timeOthers(b, to, engines, phase > 0) {
				ttfts[phase][engine] = append(ttfts[phase][engine], samples)
			}
			must(b, r.Settle(b.Context()))
		}
		_, err := backend.NewClient(r.URL, "").Post(b.Context(), "/admin/cache/purge", []byte("{}"))
		must(b, err)
		time.Sleep(time.Second) // for the file system to free the space
	}
	if after := stats(b, r); after.Cache.BytesWritten < 6<<30 || gjson.GetBytes(after.Raw, "cache.blocks_evicted").Int() == 0 {
		b.Fatalf("the store did not save and evict: %s", gjson.GetBytes(after.Raw, "cache"))
	}
	for engine, name := range engines {
		for phase, doing := range phases {
			rounds, idle := ttfts[phase][engine], ttfts[0][engine]
			all := slices.Concat(rounds...)
			b.Logf("%s engine, %-8s %5d requests, p50 %.2f ms, p99 %.2f ms, p99 %s × idle",
				name, doing, len(all), quantile(all, 0.5), quantile(all, 0.99), spread(ratios(p99s(rounds), p99s(idle))))
		}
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

// timeOthers returns each engine's milliseconds to the first token, for as long as a save takes, or an idle spell.
func timeOthers(b *testing.B, to contender, engines []string, save bool) [][]float64 {
	ended := make(chan error, 1)
	go func() { ended <- keepBusy(to, save) }()
	c, err := dial(to.address)
	must(b, err)
	defer c.Close()
	ttfts := make([][]float64, len(engines))
	for len(ended) == 0 {
		for i, model := range engines {
			ttft, err := c.stream(newRequest("", model, newQuestion()), ignoreToken)
			must(b, err)
			ttfts[i] = append(ttfts[i], bench.Millis(ttft))
			time.Sleep(2 * time.Millisecond)
		}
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
