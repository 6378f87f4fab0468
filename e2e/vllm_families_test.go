//go:build e2e

package e2e

import (
	"bytes"
	"encoding/base64"
	"encoding/json"
	"flag"
	"image"
	"image/png"
	"maps"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/fstest"

	"rekindle/backend"
	"rekindle/backend/enginetest"
	"rekindle/bench/rig/rigtest"
)

var allFamilies = flag.Bool("all-families", false, "also run vLLM with the set-ups that `make test` leaves out")

func onlyWithAllFamilies(t *testing.T) {
	if !*allFamilies {
		t.Skip("it needs -all-families")
	}
}

var (
	withLogprobs = fields{"logprobs": true} // a tiny model's words may survive wrong KV, but not their odds
	unsaved      = fields{"prompt_cache_retention": "in_memory"}
)

// vllmFamily is one kind of model or set-up.
type vllmFamily struct {
	name, model string
	flags       []string
	draft       fields      // --speculative-config; its model is one of the tests'
	block       int         // tokens
	state       bool        // it has snapshots
	extras      bool        // it also takes an adapter and images
	optional    bool        // only with -all-families
	other       *vllmFamily // settings that give KV of the same shape, which is not this one's
}

var vllmFamilies = []vllmFamily{
	{name: "Gemma3", model: "gemma3", block: 32, state: true, extras: true},
	{name: "LFM2", model: "hybrid", flags: []string{"--dtype", "bfloat16"}, block: 32, state: true, optional: true},
	{name: "Qwen3.5", model: "qwen35", flags: []string{"--dtype", "bfloat16", "--block-size", "128"}, block: 384, state: true},
	{name: "EAGLE", model: "dense-a", draft: fields{"method": "eagle", "model": "dense-eagle"}, block: 32},
	{name: "MTP", model: "mimo", draft: fields{"method": "mtp"}, block: 32, optional: true},
	{
		name: "Draft", model: "dense-a", draft: fields{"method": "draft_model", "model": "dense-b"}, block: 32, optional: true,
		other: &vllmFamily{draft: fields{"method": "draft_model", "model": "dense-a"}},
	},
	{
		name: "Ngram", model: "gemma3", draft: fields{"method": "ngram", "prompt_lookup_min": 1, "prompt_lookup_max": 3}, block: 32, state: true, optional: true,
		other: &vllmFamily{flags: []string{"--hf-overrides", `{"text_config": {"sliding_window": 120}}`}},
	},
}

func (f vllmFamily) allFlags(t testing.TB) []string {
	if f.draft == nil {
		return f.flags
	}
	draft := maps.Clone(f.draft)
	draft["num_speculative_tokens"] = 2
	if name, ok := draft["model"].(string); ok {
		draft["model"] = enginetest.Model(t, name)
	}
	text, err := json.Marshal(draft)
	must(t, err)
	return slices.Concat(f.flags, []string{"--speculative-config", string(text)})
}

// followUp is a conversation's next turn.
func followUp(body fields, reply, user string) fields {
	next := maps.Clone(body)
	next["messages"] = slices.Concat(body["messages"].([]fields), []fields{{"role": "assistant", "content": reply}, {"role": "user", "content": user}})
	return next
}

func with(body fields, more ...fields) fields {
	body = maps.Clone(body)
	for _, extra := range more {
		maps.Copy(body, extra)
	}
	return body
}

// survivor is a request whose memory hit must come back from disk. It saves nothing itself.
type survivor struct {
	name   string
	body   fields
	memory pluginReply
}

func (p pluginRig) survivor(t *testing.T, name string, body fields, atLeast int) survivor {
	t.Helper()
	s := survivor{name: name, body: with(body, unsaved)}
	s.memory = p.chat(t, s.body)
	if s.memory.record.Source != "memory" || s.memory.cached < atLeast || len(s.memory.logprobs) == 0 {
		t.Errorf("%s: got %+v, want %d tokens from memory", name, s.memory, atLeast)
	}
	return s
}

func (p pluginRig) wantFromDisk(t *testing.T, s survivor) {
	t.Helper()
	got := p.chat(t, s.body)
	got.sameAs(t, s.memory)
	if got.record.Source != "disk" || got.cached < s.memory.cached {
		t.Errorf("got %+v, want the memory hit's %d tokens from disk", got.record, s.memory.cached)
	}
	must(t, p.Forget(t.Context()))
}

func TestVLLMGivesBackAfterKill9WhatItHadInMemory(t *testing.T) {
	for _, family := range vllmFamilies {
		if !family.optional || *allFamilies {
			t.Run(family.name, func(t *testing.T) { proveFamily(t, family) })
		}
	}
}

func proveFamily(t *testing.T, family vllmFamily) {
	ctx, flags := t.Context(), family.allFlags(t)
	adapter := filepath.Join(t.TempDir(), "adapter")
	if family.extras {
		installAdapter(t, adapter, "gemma3-lora-a")
		flags = append(flags, "--enable-lora", "--lora-modules", "tuned="+adapter)
	}
	p := startPlugin(t, withEnv(startedByHand, "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"), family.model, flags...)
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(p.engineLog(t))
		}
	})
	p.wantNoRequestYet(t)
	if family.state {
		t.Run("a damaged snapshot shortens the hit", func(t *testing.T) { proveDamagedSnapshot(t, p, family) })
	}

	const systemTokens, userTokens = 1200, 450
	system := tinyTokens(1, systemTokens)
	opening := func(seed uint64) fields { return p.conversation(system, tinyTokens(seed, userTokens), withLogprobs) }
	first := p.chat(t, opening(2)).expect(t, "cold", "none")
	p.chat(t, opening(3)) // vLLM's own memory keeps state at a fork from the second conversation on
	survivors := []survivor{
		p.survivor(t, "the next turn", followUp(opening(2), first.text, tinyTokens(4, 40)), first.prompt-2*family.block),
		p.survivor(t, "a new conversation", opening(5), systemTokens-2*family.block),
	}
	if family.extras {
		survivors = append(survivors, proveImages(t, p)...)
		survivors = append(survivors, proveAdapters(t, p, adapter))
	}
	wantNoCacheTrouble(t, p.Rig)

	must(t, p.Restart(ctx))
	for _, s := range survivors {
		t.Run(s.name+" comes from disk", func(t *testing.T) { p.wantFromDisk(t, s) })
	}
	if family.draft != nil && family.name != "Ngram" && !p.counts(t, "vllm:spec_decode_num_draft_tokens_total") {
		t.Error("nothing was drafted")
	}
	if family.extras {
		t.Run("another image misses on disk, under the same uuid too", func(t *testing.T) {
			for _, uuid := range []string{"", reusedUUID} {
				if got := p.chat(t, p.aboutImage(2, uuid)); got.cached > imagePreamble+family.block {
					t.Errorf("uuid %q: %d tokens were reused", uuid, got.cached)
				}
				must(t, p.Forget(ctx))
			}
		})
		t.Run("embeddings in place of an image are refused, as on the bare engine", func(t *testing.T) {
			parts := []fields{{"type": "image_embeds", "image_embeds": "AAAA"}}
			body := with(p.conversation("", ""), fields{"messages": []fields{{"role": "user", "content": parts}}})
			if _, err := postForReply(p.URL+"/v1/chat/completions", body, nil); err == nil || !strings.Contains(err.Error(), "--enable-mm-embeds") {
				t.Errorf("got %v, want the flag named", err)
			}
		})
	}
	t.Run("a load goes on from what memory has", func(t *testing.T) {
		p.chat(t, survivors[1].body)
		p.wantFromDisk(t, survivors[0])
	})
	t.Run("a load may leave one token to compute", func(t *testing.T) {
		overhead := first.prompt - systemTokens - userTokens
		body := p.conversation(tinyTokens(6, 760-overhead), tinyTokens(7, 9), withLogprobs)
		if got := p.chat(t, body).prompt; got%family.block != 1 {
			t.Fatalf("the prompt has %d tokens", got)
		}
		s := p.survivor(t, "one token", body, 768-family.block)
		must(t, p.Forget(ctx))
		p.wantFromDisk(t, s)
	})
	t.Run("concurrent requests each get their own state back", func(t *testing.T) { proveConcurrentState(t, p, family) })
	if family.state && family.block < 100 || *allFamilies {
		recomputed := family.block
		if method := family.draft["method"]; method == "eagle" || method == "mtp" {
			recomputed += family.block // vLLM itself drops the last block of a hit
		}
		proveNextTurn(t, p, recomputed)
		proveWarm(t, p, family.block)
		proveRecomputeFromTokens(t, p, recomputed)
	}
	t.Run("doctor proves a restore", func(t *testing.T) {
		if out, err := exec.Command(rigtest.Binary, "doctor", "--config", p.ConfigPath).CombinedOutput(); err != nil {
			t.Errorf("%v: %s", err, out)
		}
	})
	t.Run("prewarming brings the latest conversation back", func(t *testing.T) {
		body := p.conversation(tinyTokens(8, 900), "hi")
		want := p.chat(t, body)
		must(t, p.Forget(ctx))
		p.KillProxy()
		p.Prewarm = true
		must(t, p.Launch(ctx))
		if got := p.chat(t, body); got.record.Source != "disk" || got.record.Restore != 0 || got.cached < want.prompt-2*family.block {
			t.Errorf("got %+v, want a hit that loads nothing", got.record)
		}
	})
	wantNoCacheTrouble(t, p.Rig)
	if family.other != nil && *allFamilies {
		t.Run("another window or draft gets none of it", func(t *testing.T) {
			p.Kill()
			p.Backends[0].Command = append(p.Backends[0].Command, family.other.allFlags(t)...)
			must(t, p.Launch(ctx))
			if got := p.chat(t, survivors[0].body); got.cached != 0 {
				t.Errorf("%d tokens were reused", got.cached)
			}
		})
	}
}

func proveDamagedSnapshot(t *testing.T, p pluginRig, family vllmFamily) {
	const systemTokens = 800
	body := p.conversation(tinyTokens(30, systemTokens), tinyTokens(31, 500), withLogprobs)
	p.chat(t, body).expect(t, "cold", "none")
	whole := p.survivor(t, "whole", body, 1300-family.block)
	must(t, p.Forget(t.Context()))
	p.KillProxy()
	damagePiece(t, p.StoreDir, func(sizes []int) int { // the snapshots come first, and have a size of their own
		return slices.IndexFunc(sizes, func(size int) bool { return size != sizes[0] }) - 1
	})
	must(t, p.Launch(t.Context()))
	got := p.chat(t, body)
	if got.text != whole.memory.text || got.cached < systemTokens-family.block || got.cached > systemTokens+32 || p.stats(t).Cache.Errors == 0 {
		t.Errorf("got %+v, want %q from the system prompt's snapshot, and the damage counted", got, whole.memory.text)
	}
	must(t, p.Forget(t.Context()))
	p.KillProxy() // which starts the count of errors anew
	must(t, p.Launch(t.Context()))
	if again := p.chat(t, whole.body); again.cached != whole.memory.cached || again.text != got.text {
		t.Errorf("got %+v, want the snapshot saved again", again)
	}
}

func proveConcurrentState(t *testing.T, p pluginRig, family vllmFamily) {
	var bodies []fields
	var running sync.WaitGroup
	for i := range 3 {
		body := p.conversation(tinyTokens(uint64(40+i), 500+100*i), tinyTokens(50, 400), withLogprobs)
		bodies = append(bodies, body)
		running.Go(func() {
			if _, err := postForReply(p.URL+"/v1/chat/completions", body, nil); err != nil {
				t.Error(err)
			}
		})
	}
	running.Wait()
	var survivors []survivor
	for _, body := range bodies {
		survivors = append(survivors, p.survivor(t, "concurrent", body, 900-2*family.block))
	}
	must(t, p.Forget(t.Context()))
	for _, s := range survivors {
		p.wantFromDisk(t, s)
	}
}

const imagePreamble = 200 // tokens

// These look like the digest that vLLM would have made. The second names another image after the restart.
var imageUUID, reusedUUID = strings.Repeat("ab", 32), strings.Repeat("cd", 32)

func (p pluginRig) aboutImage(seed uint64, uuid string) fields {
	noise, file := image.NewGray(image.Rect(0, 0, 64, 64)), new(bytes.Buffer)
	random := rand.New(rand.NewPCG(seed, 0))
	for i := range noise.Pix {
		noise.Pix[i] = byte(random.Uint32())
	}
	_ = png.Encode(file, noise) // a buffer takes anything
	picture := fields{"type": "image_url", "image_url": fields{"url": "data:image/png;base64," + base64.StdEncoding.EncodeToString(file.Bytes())}}
	if uuid != "" {
		picture["uuid"] = uuid
	}
	parts := []fields{{"type": "text", "text": tinyTokens(60, imagePreamble)}, picture, {"type": "text", "text": tinyTokens(61, 100)}}
	return with(p.conversation("", "", withLogprobs), fields{"messages": []fields{{"role": "user", "content": parts}}})
}

func proveImages(t *testing.T, p pluginRig) (survivors []survivor) {
	p.chat(t, p.aboutImage(1, reusedUUID))
	for name, uuid := range map[string]string{"an image": "", "an image with a uuid": imageUUID} {
		prompt := p.chat(t, p.aboutImage(1, uuid)).prompt
		survivors = append(survivors, p.survivor(t, name, p.aboutImage(1, uuid), prompt-32))
	}
	return survivors
}

// With both of its caches off, vLLM gives the first image after each start the same digest.
func TestVLLMKeysImagesByContentWhenItsOwnCachesAreOff(t *testing.T) {
	onlyWithAllFamilies(t)
	p := startPlugin(t, inOneProcess, "gemma3", "--no-enable-prefix-caching", "--mm-processor-cache-gb", "0", "--trust-request-mm-kwargs")
	settings := fields{"mm_processor_kwargs": fields{"do_pan_and_scan": false}}
	first := p.chat(t, with(p.aboutImage(1, ""), settings)).expect(t, "cold", "none")
	must(t, p.Restart(t.Context()))
	if other := p.chat(t, with(p.aboutImage(2, ""), settings)); other.cached > imagePreamble+32 {
		t.Errorf("another image reused %d tokens, and got %q after the first one's %q", other.cached, other.text, first.text)
	}
	again := p.chat(t, with(p.aboutImage(1, ""), settings))
	again.sameAs(t, first)
	if again.cached < first.prompt-32 {
		t.Errorf("the same image reused %d of %d tokens", again.cached, first.prompt)
	}
}

func installAdapter(t *testing.T, dir, name string) {
	must(t, os.RemoveAll(dir))
	must(t, os.CopyFS(dir, os.DirFS(enginetest.Model(t, name))))
}

// proveAdapters replaces the adapter under its name and path, and then puts the first one back.
func proveAdapters(t *testing.T, p pluginRig, dir string) survivor {
	engine := backend.NewClient(p.Backends[0].URL, "")
	defer engine.Close()
	reload := func() {
		body, _ := json.Marshal(fields{"lora_name": "tuned", "lora_path": dir, "load_inplace": true})
		_, err := engine.Post(t.Context(), "/v1/load_lora_adapter", body)
		must(t, err)
	}
	base := p.conversation(tinyTokens(70, 600), "hi", withLogprobs)
	tuned := with(base, fields{"model": "tuned"})
	plain := p.chat(t, base)
	first := p.chat(t, tuned)
	if first.cached != 0 || first.text == plain.text {
		t.Errorf("the adapter got %+v, and the base model %+v", first, plain)
	}
	s := p.survivor(t, "an adapter", tuned, 576)

	// vLLM still holds the first adapter, so nothing that it computes now may be saved as the second's.
	installAdapter(t, dir, "gemma3-lora-b")
	p.chat(t, tuned).sameAs(t, first)
	reload()
	if second := p.chat(t, tuned); second.cached != 0 || second.text == first.text {
		t.Errorf("the second adapter got %+v, and the first %+v", second, first)
	}
	installAdapter(t, dir, "gemma3-lora-a")
	reload()
	p.wantFromDisk(t, s)
	return s
}

// keepPrefixCaching is a vLLM plugin that undoes the CPU build's ban on prefix caching with MLA.
const keepPrefixCaching = `
def register():
    from vllm.platforms.cpu import CpuPlatform
    check = CpuPlatform.check_and_update_config

    def check_and_keep_caching(config):
        check(config)
        config.cache_config.enable_prefix_caching = True

    CpuPlatform.check_and_update_config = staticmethod(check_and_keep_caching)
`

// The launcher declines MLA on this CPU build, whose rotary kernel gives a token other KV in a shorter prefill.
// The test puts PyTorch's rotary embedding in its place, and turns prefix caching back on.
func TestVLLMStoresMLAOnceForAllRanks(t *testing.T) {
	onlyWithAllFamilies(t)
	const bytesPerToken = 4 * (512 + 64) * 4 // layers, the latent and its rotary part, float32
	plugins := t.TempDir()
	must(t, os.CopyFS(plugins, fstest.MapFS{
		"keep_caching.py":                           {Data: []byte(keepPrefixCaching)},
		"keep_caching-1.dist-info/METADATA":         {Data: []byte("Name: keep_caching\nVersion: 1\n")},
		"keep_caching-1.dist-info/entry_points.txt": {Data: []byte("[vllm.general_plugins]\nkeep_caching = keep_caching:register\n")},
	}))
	p := startPlugin(t, withEnv(inOneProcess, "PYTHONPATH="+plugins), "deepseek",
		"--tensor-parallel-size", "2", "--compilation-config", `{"custom_ops": ["all", "-rotary_embedding"]}`)
	body := p.conversation(tinyTokens(1, 600), "hi", withLogprobs)
	cold := p.chat(t, body).expect(t, "cold", "none")
	if written := p.stats(t).Cache.BytesWritten; written < 600*bytesPerToken || written > 800*bytesPerToken {
		t.Errorf("%d tokens' KV was written for a prompt of %d", written/bytesPerToken, cold.prompt)
	}
	s := p.survivor(t, "MLA", body, cold.prompt-16)
	s.memory.sameAs(t, cold)
	must(t, p.Restart(t.Context()))
	p.wantFromDisk(t, s)
}
