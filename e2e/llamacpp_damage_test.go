//go:build e2e

package e2e

import (
	"bytes"
	"flag"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"rekindle/backend"
	"rekindle/backend/enginetest"
	"rekindle/bench/rig"
	"rekindle/cache/damagetest"
)

var allFaults = flag.Bool("all-faults", false, "run the full count of damaged stores, as `make faults` does")

func copyModel(t *testing.T, name, to string) {
	t.Helper()
	weights, err := os.ReadFile(enginetest.Model(t, name))
	must(t, err)
	must(t, os.WriteFile(to, weights, 0o600))
}

func TestAnotherModelsKVIsAMiss(t *testing.T) {
	path := filepath.Join(t.TempDir(), "model.gguf")
	copyModel(t, "dense-a.gguf", path)
	engine := enginetest.LlamaCpp(t, "dense-a.gguf")
	engine.Command[slices.Index(engine.Command, "-m")+1] = path
	r := start(t, rig.Options{Prewarm: true, Backends: []backend.Config{engine}})
	prompt := userSays(tinyText(1, 300))
	chatWith(t, r, prompt)
	original, command := chatWith(t, r, prompt), slices.Clone(r.Backends[0].Command)

	for _, other := range []struct{ weights, flags string }{
		{"dense-b.gguf", ""},
		{"dense-a.gguf", "--lora " + enginetest.Model(t, "dense-a-lora.gguf")},
		{"dense-a.gguf", "-ctk q8_0"},
		{"dense-a.gguf", "--rope-freq-base 20000"},
	} {
		crash(t, r, func() {
			copyModel(t, other.weights, path)
			r.Backends[0].Command = slices.Concat(command, strings.Fields(other.flags))
		})
		if got := chatWith(t, r, prompt); got.State != "cold" || got.CachedTokens != 0 {
			t.Errorf("%+v: %s with %d tokens cached", other, got.State, got.CachedTokens)
		}
	}

	// The same model under other slot settings is no other model.
	crash(t, r, func() { r.Backends[0].Command = slices.Concat(command, []string{"-np", "2"}) })
	got := chatWith(t, r, prompt)
	if got.says(t, original); got.Source != "disk" {
		t.Errorf("the first model's KV was not restored: %+v", got)
	}
}

func TestAnAdapterScaleChangedAtRunTimeIsAnotherModel(t *testing.T) {
	r := startLlamaCpp(t, "dense-a.gguf", "-np", "1", "--cache-ram", "0", "--lora", enginetest.Model(t, "dense-a-lora.gguf"))
	prompt := userSays(tinyText(1, 300))
	chatWith(t, r, prompt)
	must(t, r.Forget(t.Context()))
	must(t, r.Settle(t.Context()))
	_, err := backend.NewClient(r.Backends[0].URL, "").Post(t.Context(), "/lora-adapters", []byte(`[{"id":0,"scale":0.25}]`))
	must(t, err)
	chatWith(t, r, prompt).is(t, "cold", "none", 0)
}

func TestADamagedStoreIsAMissWithTheRightReply(t *testing.T) {
	r := startLlamaCpp(t, "dense-a.gguf", "-np", "1")
	prompt := userSays(tinyText(1, 300))
	cold := chatWith(t, r, prompt)
	random := rand.New(rand.NewPCG(1, 2))
	damages := []struct {
		name  string
		apply func([]byte) []byte
	}{
		{"a bit flipped in every block", func(file []byte) []byte {
			for at := 0; at+4096 <= len(file); at += 4096 {
				if bytes.Count(file[at:at+4096], []byte{0}) < 100 { // a page of tensors
					file[at+random.IntN(4096)] ^= 0x40
				}
			}
			return file
		}},
		{"truncated", func(file []byte) []byte { return file[:100_000] }},
		{"garbage", func(file []byte) []byte {
			for i := range file[:min(len(file), 1<<20)] {
				file[i] = byte(random.Uint32())
			}
			return file
		}},
	}
	for _, damage := range damages {
		crash(t, r, func() {
			path := filepath.Join(r.StoreDir, "kv.db")
			file, err := os.ReadFile(path)
			must(t, err)
			must(t, os.WriteFile(path, damage.apply(file), 0o600))
		})
		got := chatWith(t, r, prompt).is(t, "restart", "none", 0)
		if got.says(t, cold); got.CachedTokens != 0 || settledStats(t, r).Cache.Errors == 0 {
			t.Errorf("%s: %d tokens cached, and it must be counted as an error", damage.name, got.CachedTokens)
		}
	}
	crash(t, r)
	chatWith(t, r, prompt).is(t, "restart", "disk", 300)
}

// The engine stays up and forgets. Every other store is damaged under the running proxy.
func TestRandomDamageChangesNoReply(t *testing.T) {
	r := startExactLlamaCpp(t, "dense-a.gguf", "-np", "1", "--cache-ram", "0")
	prompts := []transcript{userSays(tinyText(1, 200)), userSays(tinyText(1, 150) + tinyText(2, 60)), userSays(tinyText(3, 100))}
	var want []answered
	for _, prompt := range prompts {
		want = append(want, chatWith(t, r, prompt))
	}
	must(t, r.Settle(t.Context()))
	r.KillProxy()
	path := filepath.Join(r.StoreDir, "kv.db")
	sound, stores, outcomes := damagetest.Read(t, path), 10, map[string]int{}
	if *allFaults {
		stores = 200
	}
	for seed := range stores {
		damage := damagetest.Damages[seed%len(damagetest.Damages)]
		spoilt, running := sound.With(damage, rand.New(rand.NewPCG(uint64(seed), 3))), seed%2 == 1
		r.KillProxy()
		if sound.Write(t, path); !running {
			spoilt.Write(t, path)
		}
		if must(t, r.Launch(t.Context())); running {
			spoilt.Write(t, path)
		}
		for i, prompt := range prompts {
			must(t, r.Forget(t.Context()))
			got := chatWith(t, r, prompt)
			switch got.says(t, want[i]); {
			case got.Source != "disk":
				outcomes["missed"]++
			case got.CachedTokens < got.PromptTokens-1:
				outcomes["restored in part"]++
			default:
				outcomes["restored"]++
			}
			must(t, r.Settle(t.Context()))
		}
		if t.Failed() {
			t.Fatalf("seed %d, %s, running %v", seed, damage.Name, running)
		}
	}
	if t.Log(outcomes); outcomes["missed"]+outcomes["restored in part"] == 0 || *allFaults && len(outcomes) != 3 {
		t.Error("the damage misses some of its targets")
	}
}

func TestAStoreOrSlotDirectoryThatVanishesFailsNoRequest(t *testing.T) {
	r := startLlamaCpp(t, "dense-a.gguf", "-np", "1", "--cache-ram", "0")
	first, second := userSays(tinyText(1, 200)), userSays(tinyText(2, 200))
	chatWith(t, r, first)
	must(t, r.Settle(t.Context()))

	slots := r.Backends[0].SlotDir
	must(t, os.RemoveAll(slots))
	must(t, os.WriteFile(slots, nil, 0o600)) // nothing can be written below a file
	chatWith(t, r, second).is(t, "cold", "none", 0)
	chatWith(t, r, first).is(t, "cold", "none", 0)
	if c := settledStats(t, r).Cache; c.Errors == 0 || c.SavesDropped == 0 {
		t.Errorf("the failures were not counted: %+v", c)
	}

	must(t, os.Remove(slots))
	must(t, os.RemoveAll(r.StoreDir))
	chatWith(t, r, second)
	crash(t, r)
	if got := chatWith(t, r, second); got.Source != "disk" {
		t.Errorf("the store did not come back: %+v", got)
	}
}
