//go:build e2e

package e2e

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/pelletier/go-toml/v2"
	openai "github.com/sashabaranov/go-openai"
	"golang.org/x/sys/unix"

	"rekindle/backend"
	"rekindle/backend/enginetest"
	"rekindle/bench"
	"rekindle/bench/rig"
)

// These benchmarks set rekindle beside llama-server alone, and print each speed
// target as met or missed. They fail only on a wrong state or a wrong reply.

const (
	replyTokens = 4
	plainFile   = "plain.bin"
)

// sideBySide is one engine, reached through the proxy and directly.
type sideBySide struct {
	*testing.B
	rig             *rig.Rig
	proxied, direct *bench.Client
	engine          *backend.Client
	sizer           bench.Sizer
}

// startSideBySide runs the one-slot backend in REKINDLE_BENCH_CONFIG, or else a tiny model.
func startSideBySide(b *testing.B) *sideBySide {
	var config struct{ Backend []backend.Config }
	if path := os.Getenv("REKINDLE_BENCH_CONFIG"); path != "" {
		text, err := os.ReadFile(path)
		must(b, err)
		must(b, toml.Unmarshal(text, &config))
	} else {
		config.Backend = append(config.Backend, enginetest.LlamaCpp(b, "dense-a.gguf", "-np", "1", "-c", "17408"))
	}
	r := start(b, rig.Options{Backends: config.Backend})
	url := r.Backends[0].URL
	s := &sideBySide{B: b, rig: r, proxied: bench.NewClient(r.URL, ""), direct: bench.NewClient(url, ""), engine: backend.NewClient(url, "")}
	s.proxied.IgnoreEOS, s.direct.IgnoreEOS = true, true
	var err error
	s.sizer, err = bench.NewSizer(b.Context(), s.proxied, "m")
	must(b, err)
	must(b, r.Settle(b.Context()))
	return s
}

func (s *sideBySide) question(seed uint64, context int) openai.ChatCompletionRequest {
	return bench.Question("m", s.sizer.Prompt(seed, context-32), replyTokens)
}

// through asks the proxy, which must report the state given, if one is.
func (s *sideBySide) through(request openai.ChatCompletionRequest, state string) bench.Reply {
	s.Helper()
	reply, record := askSettled(s.B, s.rig, s.proxied, request)
	if state != "" && record.State != state {
		s.Fatalf("want %s, got %+v", state, record)
	}
	return reply
}

func (s *sideBySide) directly(request openai.ChatCompletionRequest) bench.Reply {
	s.Helper()
	reply, err := s.direct.Chat(s.Context(), request)
	must(s, err)
	return reply
}

// slot has the engine save its slot to a plain file, or restore it.
func (s *sideBySide) slot(action string) {
	_, err := s.engine.Post(s.Context(), "/slots/0?action="+action, map[string]string{"filename": plainFile})
	must(s, err)
}

// restart kills and starts both. Mapped pages cannot be dropped, so a cold page
// cache is made while nothing runs, and again after whatever the start has read.
func (s *sideBySide) restart(coldPageCache bool) {
	s.rig.Kill()
	if coldPageCache {
		dropPages(s.B, s.rig.StoreDir, s.rig.Backends[0].SlotDir)
	}
	must(s, s.rig.Launch(s.Context()))
	if coldPageCache {
		dropPages(s.B, s.rig.StoreDir, s.rig.Backends[0].SlotDir)
	}
}

func dropPages(b *testing.B, dirs ...string) {
	for _, dir := range dirs {
		must(b, filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
			if err != nil || !entry.Type().IsRegular() {
				return err
			}
			var disk unix.Statfs_t
			if unix.Statfs(path, &disk) == nil && disk.Type == unix.TMPFS_MAGIC {
				return fmt.Errorf("%s is in memory, so its page cache cannot be cold; set TMPDIR to a folder on disk", dir)
			}
			file, err := os.Open(path)
			if err != nil {
				return err
			}
			defer file.Close()
			if err := file.Sync(); err != nil { // dirty pages stay
				return err
			}
			return unix.Fadvise(int(file.Fd()), 0, 0, unix.FADV_DONTNEED)
		}))
	}
}

func (s *sideBySide) overhead(name string, through, direct timings) {
	extra := through.median() - direct.median()
	target(s.B, extra <= max(2, 0.05*direct.median()), "%s through rekindle %v, direct %v: %+.1f ms, %+.1f%%; target 5%% or 2 ms",
		name, through, direct, extra, 100*extra/direct.median())
}

// BenchmarkRestart gets every figure of a context from one cold prefill.
func BenchmarkRestart(b *testing.B) {
	for i, speedup := range []float64{9.6, 16.5, 35, 65, 110} {
		context := 1024 << i
		b.Run(bench.ContextLabel(context), func(b *testing.B) { startSideBySide(b).measureRestart(context, speedup) })
	}
}

func (s *sideBySide) measureRestart(context int, wantSpeedup float64) {
	const trials = 5
	request := s.question(1, context)
	cold := s.through(request, bench.Cold)
	want := s.through(request, bench.Prefix)
	sameAsMemoryHit := func(reply bench.Reply) bench.Reply {
		s.Helper()
		if reply.Text != want.Text || reply.CachedTokens != want.CachedTokens {
			s.Fatalf("got %+v, but the memory hit was %+v", reply, want)
		}
		return reply
	}
	fmt.Printf("       %s: cold %.0f ms for %d tokens\n", s.Name(), bench.Millis(cold.TTFT), cold.PromptTokens)

	var warm timings
	for range trials {
		must(s, s.rig.Forget(s.Context()))
		warm.add(sameAsMemoryHit(s.through(request, bench.Warm)))
	}
	fmt.Printf("       %s: warm %v\n", s.Name(), warm)
	s.measureMemoryHit(request)
	s.slot("save")

	for _, pageCache := range []string{"warm", "cold"} {
		limit := map[string]float64{"warm": 1.5, "cold": 1.2}[pageCache]
		var through, own timings
		for range trials {
			s.restart(pageCache == "cold")
			through.add(sameAsMemoryHit(s.through(request, bench.Restart)))

			s.restart(pageCache == "cold")
			began := time.Now()
			s.slot("restore")
			restoring := time.Since(began)
			reply := sameAsMemoryHit(s.directly(request))
			reply.TTFT += restoring
			own.add(reply)
		}
		ratio, speedup := through.median()/own.median(), bench.Millis(cold.TTFT)/through.median()
		target(s.B, ratio <= limit, "%s page cache: restart %v, the engine's own restore %v: %.2f times; target %g", pageCache, through, own, ratio, limit)
		target(s.B, speedup > wantSpeedup, "%s page cache: cold ÷ restart %.1f; target %g", pageCache, speedup, wantSpeedup)
		s.ReportMetric(ratio, "restart/own-"+pageCache)
	}
	measurePrewarmed(s.B, s.rig, s.proxied, request)
}

// measureMemoryHit alternates short runs, so that both sides meet the same noise. A run's
// first request is not counted: the proxy has then to catch up with a slot used behind its back.
func (s *sideBySide) measureMemoryHit(request openai.ChatCompletionRequest) {
	const runs, length = 4, 5
	var through, direct timings
	for range runs {
		s.through(request, "")
		for range length {
			through.add(s.through(request, bench.Prefix))
		}
		s.directly(request)
		for range length {
			direct.add(s.directly(request))
		}
	}
	s.overhead("memory hit", through, direct)
}

// BenchmarkColdOverhead uses short prompts, where a fixed cost shows most.
func BenchmarkColdOverhead(b *testing.B) {
	const pairs, context = 11, 256
	s := startSideBySide(b)
	var through, direct timings
	for i := range uint64(pairs) {
		through.add(s.through(s.question(2*i, context), bench.Cold))
		direct.add(s.directly(s.question(2*i+1, context)))
	}
	s.overhead("cold request", through, direct)
	b.ReportMetric(through.median()/direct.median(), "through/direct")
}

func BenchmarkTenTurns(b *testing.B) {
	const turns, tokensATurn = 10, 200
	s := startSideBySide(b)
	before := settledStats(s, s.rig).Cache
	request := openai.ChatCompletionRequest{Model: "m", MaxTokens: 16}
	var reply bench.Reply
	for turn := range uint64(turns) {
		request.Messages = append(request.Messages, s.question(turn, tokensATurn).Messages...)
		reply = s.through(request, "")
		request.Messages = append(request.Messages, openai.ChatCompletionMessage{Role: openai.ChatMessageRoleAssistant, Content: reply.Text})
	}
	after := settledStats(s, s.rig).Cache
	s.slot("save")
	final, err := os.Stat(filepath.Join(s.rig.Backends[0].SlotDir, plainFile))
	must(b, err)

	const mb = 1e6
	written, handedOver, kv := float64(after.BytesWritten-before.BytesWritten), float64(after.HandoverBytes-before.HandoverBytes), float64(final.Size())
	if written < 0.9*kv {
		b.Fatalf("only %.0f of %.0f bytes were stored", written, kv)
	}
	target(s.B, written <= 1.5*kv, "%.1f MB written for a final KV of %.1f MB (%d tokens): %.2f times; target 1.5. Hand-over files: %.1f MB, %.2f times",
		written/mb, kv/mb, reply.PromptTokens+reply.CompletionTokens, written/kv, handedOver/mb, handedOver/kv)
	b.ReportMetric(written/kv, "written/KV")
}
