//go:build e2e

package e2e

import (
	"os/exec"
	"slices"
	"testing"
	"time"

	"github.com/sashabaranov/go-openai"
	"github.com/tidwall/gjson"

	"rekindle/backend"
	"rekindle/backend/enginetest"
	"rekindle/bench"
	"rekindle/bench/rig"
	"rekindle/bench/rig/rigtest"
	"rekindle/cache/s3"
	"rekindle/cache/s3/s3test"
)

// sharer is a proxy with a disk and a llama-server of its own, and the common bucket.
type sharer struct {
	*rig.Rig
	t      *testing.T
	client *bench.Client
}

func startSharer(t *testing.T, bucket s3.Config, model string, edits ...func(*backend.Config)) sharer {
	engine := enginetest.LlamaCpp(t, model, "--cache-ram", "0")
	for _, edit := range edits {
		edit(&engine)
	}
	r := start(t, rig.Options{
		Backends: []backend.Config{engine},
		Env:      []string{"AWS_ACCESS_KEY_ID=" + bucket.AccessKey, "AWS_SECRET_ACCESS_KEY=" + bucket.SecretKey, "AWS_SESSION_TOKEN="},
		Settings: map[string]any{"shared": map[string]any{
			"endpoint": bucket.Endpoint, "bucket": bucket.Bucket, "region": bucket.Region, "prefix": model, "interval": "100ms", "timeout": "10s",
		}},
	})
	client := bench.NewClient(r.URL, "")
	client.IgnoreEOS = true
	t.Cleanup(client.Close)
	return sharer{r, t, client}
}

func (s sharer) ask(request openai.ChatCompletionRequest, state, source string) bench.Reply {
	s.t.Helper()
	reply, err := s.client.Chat(s.t.Context(), request)
	must(s.t, err)
	must(s.t, s.Settle(s.t.Context()))
	stats, err := s.Stats(s.t.Context())
	must(s.t, err)
	if got := stats.Recent[0]; got.State != state || got.Source != source {
		s.t.Fatalf("want %s from %s, got %+v and %s", state, source, got, gjson.GetBytes(stats.Raw, "cache"))
	}
	return reply
}

func (s sharer) figure(name string) int64 {
	stats, err := s.Stats(s.t.Context())
	must(s.t, err)
	return gjson.GetBytes(stats.Raw, "cache.shared."+name).Int()
}

func (s sharer) await(what string, holds func() bool) {
	s.t.Helper()
	for deadline := time.Now().Add(time.Minute); !holds(); time.Sleep(20 * time.Millisecond) {
		if time.Now().After(deadline) {
			s.t.Fatalf("timed out waiting until %s", what)
		}
	}
}

func (s sharer) awaitUploads() {
	s.await("the uploads are done", func() bool { return s.figure("pending_uploads") == 0 })
}

func longQuestion(seed uint64) openai.ChatCompletionRequest {
	return bench.Question("model", tinyTokens(seed, 3000), 8)
}

func TestSecondProxyWithAnEmptyDiskHitsFromSeaweedFS(t *testing.T) {
	seaweed, err := s3test.Start()
	must(t, err)
	defer seaweed.Stop()

	t.Run("snapshots", func(t *testing.T) {
		first := startSharer(t, seaweed.Config, "hybrid.gguf")
		first.ask(longQuestion(1), "cold", "none")
		must(t, first.Forget(t.Context()))
		fromDisk := first.ask(longQuestion(1), "warm", "disk")
		first.awaitUploads()
		got := startSharer(t, seaweed.Config, "hybrid.gguf").ask(longQuestion(1), "warm", "disk")
		if got.Text != fromDisk.Text || got.CachedTokens != fromDisk.CachedTokens {
			t.Errorf("from the bucket: %+v\nfrom the disk: %+v", got, fromDisk)
		}
		unlike := startSharer(t, seaweed.Config, "hybrid.gguf", func(c *backend.Config) {
			c.Command = slices.Concat([]string{serverWithKernels(t, "sse42")}, c.Command[1:], []string{"-ub", "16"})
		})
		if got := unlike.ask(longQuestion(1), "warm", "disk"); got.CachedTokens != fromDisk.CachedTokens {
			t.Errorf("on another CPU: %+v", got)
		}
	})

	first := startSharer(t, seaweed.Config, "dense-a.gguf")
	cold := first.ask(longQuestion(1), "cold", "none")
	fromMemory := first.ask(longQuestion(1), "prefix", "memory")
	first.awaitUploads()
	second := startSharer(t, seaweed.Config, "dense-a.gguf")
	got := second.ask(longQuestion(1), "warm", "disk")
	if got.Text != fromMemory.Text || got.CachedTokens != fromMemory.CachedTokens || second.figure("bytes_fetched") == 0 {
		t.Errorf("from the bucket: %+v\nfrom memory: %+v", got, fromMemory)
	}
	t.Logf("%d tokens: cold %v, from the bucket %v, from memory %v", got.PromptTokens, cold.TTFT, got.TTFT, fromMemory.TTFT)

	// A proxy that is already running learns of new packs.
	second.ask(longQuestion(2), "cold", "none")
	second.ask(longQuestion(3), "cold", "none")
	second.awaitUploads()
	first.await("both know the same blocks", func() bool { return first.figure("blocks") == second.figure("blocks") })
	first.ask(longQuestion(2), "warm", "disk")

	// A purge on one proxy takes the other's packs too.
	if out, err := exec.Command(rigtest.Binary, "cache", "purge", "--config", second.ConfigPath).CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	must(t, second.Forget(t.Context()))
	second.ask(longQuestion(1), "cold", "none")

	// Without the bucket, a request is a miss and no failure.
	second.ask(longQuestion(4), "cold", "none")
	second.awaitUploads()
	seaweed.Stop()
	first.ask(longQuestion(4), "cold", "none")
}
