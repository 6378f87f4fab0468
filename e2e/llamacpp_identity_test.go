//go:build e2e

package e2e

import (
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/tidwall/gjson"

	"rekindle/backend"
	"rekindle/backend/enginetest"
	"rekindle/bench/rig"
	"rekindle/cache"
)

// serverWithKernels is the current build with one set of CPU kernels: another machine, as far as rounding goes.
func serverWithKernels(t testing.TB, kernels string) string {
	t.Helper()
	dir := t.TempDir()
	for _, name := range []string{"llama-server", "libggml-cpu-" + kernels + ".so"} {
		file, err := os.ReadFile(enginetest.Tool(t, "llamacpp-current/bin/"+name))
		must(t, err)
		must(t, os.WriteFile(filepath.Join(dir, name), file, 0o700))
	}
	return filepath.Join(dir, "llama-server")
}

// inQ4 quantizes a test model. Kernels differ far more on that than on float16.
func inQ4(t testing.TB, model string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), model)
	quantize := enginetest.Tool(t, "llamacpp-current/bin/llama-quantize")
	if out, err := exec.CommandContext(t.Context(), quantize, "--allow-requantize", enginetest.Model(t, model), path, "Q4_0", "1").CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	return path
}

// changeable is a rig whose engine can come back as another.
type changeable struct {
	*rig.Rig
	t       *testing.T
	command []string
}

func startChangeable(t *testing.T, config backend.Config, env ...string) changeable {
	r := start(t, rig.Options{Backends: []backend.Config{config}, Env: env})
	return changeable{r, t, r.Backends[0].Command}
}

// become restarts everything with another program, unless that is "", and with flags after the first ones.
func (c changeable) become(program string, flags ...string) {
	c.t.Helper()
	crash(c.t, c.Rig, func() {
		c.Backends[0].Command = slices.Concat(c.command, flags)
		if program != "" {
			c.Backends[0].Command[0] = program
		}
	})
}

// wantReuse asks for a chat that must come from the disk, and be answered as from no cache.
func (c changeable) wantReuse(after string, chat transcript) {
	c.t.Helper()
	// These random models' log-probabilities span about 20, so a word from wrong KV is far further off than this.
	const rounding = 1
	got := chatWith(c.t, c.Rig, chat)
	c.t.Logf("after %s: %d of %d tokens", after, got.CachedTokens, got.PromptTokens)
	if got.Source != "disk" || got.CachedTokens*100 < got.PromptTokens*95 {
		c.t.Errorf("after %s, %d of %d tokens came from %s", after, got.CachedTokens, got.PromptTokens, got.Source)
	}
	wantNoCacheTrouble(c.t, c.Rig)
	wantFreshReply(c.t, c.Backends[0].URL, call{chat: chat, maxTokens: 8}, got.Text, rounding)
}

func TestKVOutlivesOtherKernelsBatchesAndSlotCounts(t *testing.T) {
	older := serverWithKernels(t, "sse42")
	for _, model := range []string{"dense-a.gguf", "hybrid.gguf", "qwen35.gguf", "sliding.gguf"} {
		t.Run(model, func(t *testing.T) {
			c := startChangeable(t, enginetest.LlamaCpp(t, model, "-m", inQ4(t, model)))
			chat := userSays(tinyText(1, 400))
			chatWith(t, c.Rig, chat)
			c.become(older)
			c.wantReuse("another CPU", chat)
			c.become("", "-np", "3", "-ub", "16", "--no-repack")
			c.wantReuse("other slots and batches", chat)
			// The next turn is saved from three streams, and must go back into one.
			chat = chat.with("assistant", " ok").with("user", tinyText(2, 200))
			chatWith(t, c.Rig, chat)
			c.become("")
			c.wantReuse("the first settings again", chat)
		})
	}
}

func TestKVOfTheOlderBuildHitsUnderTheCurrentWhereTheLayoutsAgree(t *testing.T) {
	for model, agree := range map[string]bool{"dense-a.gguf": true, "hybrid.gguf": true, "sliding.gguf": false} {
		t.Run(model, func(t *testing.T) {
			c := startChangeable(t, enginetest.OlderLlamaCpp(t, model))
			chat := userSays(tinyText(1, 400))
			chatWith(t, c.Rig, chat)
			if c.become(enginetest.LlamaServer(t)); agree {
				c.wantReuse("the upgrade", chat)
			} else if got := chatWith(t, c.Rig, chat); got.CachedTokens > 0 {
				t.Errorf("%d tokens were restored from another layout", got.CachedTokens)
			}
		})
	}
}

// While it cannot read an engine's flags, rekindle names KV as the releases named all of it.
func TestKVThatIsNamedByTheExactProbeOutlivesOtherKernelsOnceItsEngineIsKnown(t *testing.T) {
	other, config := serverWithKernels(t, "sse42"), enginetest.LlamaCpp(t, "hybrid.gguf", "-m", inQ4(t, "hybrid.gguf"))
	front := httptest.NewServer(forwardTo(config.URL))
	t.Cleanup(front.Close)
	engine := startBare(t, config)
	c := changeable{start(t, rig.Options{Backends: []backend.Config{{URL: front.URL, SlotDir: config.SlotDir}}}), t, config.Command}
	chat := userSays(tinyText(1, 400))
	chatWith(t, c.Rig, chat)

	crash(t, c.Rig, engine.stop, func() { c.Backends[0] = config })
	c.become(other, "-ub", "16")
	c.wantReuse("another CPU", chat)
}

// The variable leaves every bit of the probe as it is, as one that acts only on long prompts would.
func TestKVThatWasMadeWithAnUnknownSettingHitsOnlyWithThatSetting(t *testing.T) {
	c := startChangeable(t, enginetest.LlamaCpp(t, "dense-a.gguf"), "LLAMA_ARG_OF_TOMORROW=1")
	chat := userSays(tinyText(1, 400))
	chatWith(t, c.Rig, chat)
	first := c.Env
	for _, c.Env = range [][]string{{"LLAMA_ARG_OF_TOMORROW=2"}, {"LLAMA_ARG_OF_NEXT_YEAR=1"}, nil} {
		if c.become(""); chatWith(t, c.Rig, chat).CachedTokens > 0 {
			t.Errorf("it hits with %q", c.Env)
		}
	}
	c.Env = first
	c.become("")
	c.wantReuse("the first setting again", chat)
}

// controlVector writes one that pushes the second layer of a tiny model along its first dimension.
func controlVector(t *testing.T, push float32) string {
	const name, dim = "direction.1", 256
	var file []byte
	for _, field := range []any{[]byte("GGUF"), uint32(3), uint64(1), uint64(0), uint64(len(name)), []byte(name), uint32(1), uint64(dim), uint32(0), uint64(0), [29]byte{}, [dim]float32{push}} {
		file, _ = binary.Append(file, binary.LittleEndian, field)
	}
	path := filepath.Join(t.TempDir(), "vector.gguf")
	must(t, os.WriteFile(path, file, 0o600))
	return path
}

// withOneBitChanged copies a model, with the lowest bit of one weight turned.
func withOneBitChanged(t *testing.T, model string, random *rand.Rand) string {
	file, err := os.ReadFile(enginetest.Model(t, model))
	must(t, err)
	file[(len(file)/10+random.IntN(len(file)*9/10))&^3] ^= 1
	path := filepath.Join(t.TempDir(), model)
	must(t, os.WriteFile(path, file, 0o600))
	return path
}

func TestNoNearMissHits(t *testing.T) {
	random := rand.New(rand.NewPCG(28, 1))
	near := func(value float64) string { return fmt.Sprintf("%.9g", value*(1+1e-6+1e-4*random.Float64())) }
	lora, vector := enginetest.Model(t, "dense-a-lora.gguf"), controlVector(t, 1e-6)
	for model, changes := range map[string][]string{
		"dense-a.gguf": {
			"--rope-freq-base " + near(10000), "--rope-freq-scale " + near(1), "--yarn-attn-factor " + near(1),
			"--override-kv llama.attention.layer_norm_rms_epsilon=float:" + near(1e-5),
			"--lora-scaled " + lora + ":" + near(1e-6), "--lora-scaled " + lora + ":" + near(1e-6),
			"--control-vector " + vector, "--control-vector-scaled " + vector + ":" + near(1), "--control-vector " + controlVector(t, 2e-6),
			"--control-vector " + vector + " --control-vector-layer-range 2 3",
			"-ctk bf16", "--cache-reuse 256", "--lora-init-without-apply", // the last stands for a flag that is not known
		},
		"sliding.gguf": {"--override-kv gemma3.attention.sliding_window=int:129", "--override-kv gemma3.rope.freq_base_swa=float:" + near(10000)},
		"hybrid.gguf":  {"--rope-freq-base " + near(10000)},
	} {
		changes = append(changes, "-m "+withOneBitChanged(t, model, random), "-m "+withOneBitChanged(t, model, random))
		t.Run(model, func(t *testing.T) {
			c := startChangeable(t, enginetest.LlamaCpp(t, model, "-np", "1"))
			chat := userSays(tinyText(1, 150))
			chatWith(t, c.Rig, chat)
			for _, change := range changes {
				c.become("", strings.Fields(change)...)
				if got := chatWith(t, c.Rig, chat); got.CachedTokens > 0 {
					t.Errorf("with %s, %d tokens were cached", change, got.CachedTokens)
				}
			}
			c.become("")
			c.wantReuse("all those changes", chat)
		})
	}
}

func TestAnEngineWhoseFilesOrFlagsAreHiddenMissesOnOtherKernels(t *testing.T) {
	weights, other := inQ4(t, "dense-a.gguf"), serverWithKernels(t, "sse42")
	for _, hidden := range []string{"flags", "the file that it loaded"} {
		t.Run(hidden, func(t *testing.T) {
			config := enginetest.LlamaCpp(t, "dense-a.gguf", "-m", weights)
			seen := backend.Config{URL: config.URL, SlotDir: config.SlotDir}
			if hidden == "flags" {
				front := httptest.NewServer(forwardTo(config.URL))
				t.Cleanup(front.Close)
				seen.URL = front.URL
			}
			var engine bareEngine
			launch := func() {
				if engine = startBare(t, config); hidden != "flags" {
					must(t, os.Chmod(weights, 0o600)) // as far as anyone can tell, it has been written to
				}
			}
			launch()
			r := start(t, rig.Options{Backends: []backend.Config{seen}})
			chat := userSays(tinyText(1, 200))
			chatWith(t, r, chat)
			crash(t, r, engine.stop, launch)
			chatWith(t, r, chat).is(t, "restart", "disk", 200)
			config.Command[0] = other
			crash(t, r, engine.stop, launch)
			if got := chatWith(t, r, chat); got.CachedTokens > 0 {
				t.Errorf("%d tokens were cached", got.CachedTokens)
			}
		})
	}
}

func TestAChangeIsNamedAtTheStartByDoctorInTheListAndInTheMiss(t *testing.T) {
	const change = "KV type f16 → q8_0"
	c := startChangeable(t, enginetest.LlamaCpp(t, "dense-a.gguf"))
	chat := userSays(tinyText(1, 300))
	chatWith(t, c.Rig, chat)
	c.become("", "-ctk", "q8_0", "-ctv", "q8_0")
	if log := c.Log(); !strings.Contains(log, change) {
		t.Errorf("the log is %s", log)
	}
	t.Log(wantOutput(t, "no longer fits: "+change, "doctor", "--config", c.ConfigPath))
	t.Log(wantOutput(t, "no longer fits: "+change, "cache", "ls", "--config", c.ConfigPath))
	chatWith(t, c.Rig, chat)
	if got := gjson.GetBytes(settledStats(t, c.Rig).Raw, "recent.0.miss.summary").Str; got != "model changed: "+change {
		t.Errorf("the miss reads %q", got)
	}

	c.become("", "-m", enginetest.Model(t, "dense-b.gguf"))
	c.become("", "-m", inQ4(t, "dense-a.gguf"), "-fa", "off", "--rope-freq-base", "50000")
	must(t, c.Settle(t.Context()))
	c.Kill()
	withStore(t, c.Rig, func(store *cache.Store, _ string) {
		models := store.Models() // the latest first
		if len(models) != 4 || !models[3].SameModel(models[0]) || !models[2].SameModel(models[0]) || models[3].SameModel(models[1]) {
			t.Errorf("a quantization must be the same model, and other weights another: %+v", models)
		}
	})
}
