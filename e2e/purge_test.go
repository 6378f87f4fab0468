//go:build e2e

package e2e

import (
	"bytes"
	byteorder "encoding/binary"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/tidwall/gjson"

	"rekindle/backend"
	"rekindle/backend/enginetest"
	"rekindle/bench/rig"
	"rekindle/bench/rig/rigtest"
	"rekindle/cache"
)

func onLlamaCpp(t *testing.T, model string, settings fields) pluginRig {
	engine := enginetest.LlamaCpp(t, model, slices.Concat(exactSums, []string{"--alias", "tiny"})...)
	return pluginRig{start(t, rig.Options{Backends: []backend.Config{engine}, Settings: settings}), "tiny"}
}

// storedAfter returns samples of the token ids and of the KV that a stopped rig's store has of its latest conversation, from a position on.
func storedAfter(t *testing.T, r *rig.Rig, position int) (samples [][]byte) {
	withStore(t, r, func(store *cache.Store, fingerprint string) {
		for _, ns := range store.Namespaces(fingerprint) {
			chain := store.Recent(ns, 1)[0]
			for at := position; at+16 <= len(chain.Tokens); at += 64 {
				ids, _ := byteorder.Append(nil, byteorder.BigEndian, chain.Tokens[at:at+16])
				samples = append(samples, ids)
			}
			_, err := store.Load(t.Context(), store.Match(chain).From(position/chain.BlockTokens), func(_ int, payload []byte) error {
				samples = append(samples, bytes.Clone(payload[len(payload)-64:])) // of the last layer, which depends on all tokens before
				return nil
			})
			must(t, err)
			if m := store.MatchSnapshot(chain); m.Tokens > position {
				var state bytes.Buffer
				must(t, store.LoadSnapshot(t.Context(), m, &state))
				samples = append(samples, state.Bytes()[state.Len()*3/4:][:64])
			}
		}
	})
	return samples
}

// foundIn counts the samples that some file under dir holds.
func foundIn(t *testing.T, dir string, samples [][]byte) (found int) {
	var all []byte
	must(t, filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Type().IsRegular() {
			data, _ := os.ReadFile(path) // the proxy may have removed it
			all = append(all, data...)
		}
		return err
	}))
	for _, sample := range samples {
		if bytes.Contains(all, sample) {
			found++
		}
	}
	return found
}

// provePurges restarts only the proxy, since some engines take long to start.
func provePurges(t *testing.T, p pluginRig) {
	const systemTokens = 600
	config, system := "--config="+p.ConfigPath, tinyTokens(70, systemTokens)
	fromDisk := func(body fields) pluginReply {
		must(t, p.Forget(t.Context()))
		return p.chat(t, body)
	}
	others, opening := p.conversation(system, tinyTokens(71, 200)), p.conversation(system, tinyTokens(72, 300))
	first := p.chat(t, opening)
	want := p.chat(t, others)
	retry := p.chat(t, p.conversation(system, tinyTokens(72, 300), fields{"temperature": 1, "seed": 1, "max_tokens": 100}))
	secondTurn := followUp(opening, first.text, tinyTokens(73, 200))
	second := p.chat(t, secondTurn)

	p.KillProxy()
	secret := storedAfter(t, p.Rig, 768)
	if found := foundIn(t, p.StoreDir, secret); found < len(secret) || found < 4 {
		t.Fatalf("before the purge, the search finds %d of %d samples", found, len(secret))
	}
	must(t, p.Launch(t.Context()))
	wantRefusal(t, "knows no request", "cache", "purge", config, "--conversation", "rk-nobody")
	wantRefusal(t, "has no model", "cache", "purge", config, "--model", "nothing")
	wantOutput(t, "tokens stay", "cache", "purge", config, "--conversation", retry.record.ID)
	wantRefusal(t, "knows no request", "cache", "purge", config, "--conversation", first.record.ID)
	p.chat(t, p.conversation(system, tinyTokens(74, 100))) // the engine still has the secret in its memory
	if found := foundIn(t, p.StoreDir, secret); found > 0 {
		t.Errorf("%d of %d samples of the conversation are still on the disk", found, len(secret))
	}
	fromDisk(others).expect(t, "warm", "disk").sameAs(t, want)
	again := fromDisk(secondTurn)
	if again.sameAs(t, second); again.cached < systemTokens-128 || again.cached > systemTokens+32 {
		t.Errorf("the purged conversation got %d tokens from the disk, want its system prompt alone", again.cached)
	}

	p.KillProxy()
	wantOutput(t, "Removed the KV of", "cache", "purge", config, "--model", p.model)
	if found := foundIn(t, p.StoreDir, secret); found > 0 {
		t.Errorf("%d samples are on the disk after the model's purge", found)
	}
	wantOutput(t, "empty", "cache", "ls", config)
	must(t, p.Launch(t.Context()))
	fromDisk(others).expect(t, "cold", "none").sameAs(t, want)
}

func TestPurgeTakesOneConversationOrModelAndLeavesNoByte(t *testing.T) {
	for _, model := range []string{"dense-a.gguf", "hybrid.gguf"} {
		t.Run(model, func(t *testing.T) { provePurges(t, onLlamaCpp(t, model, nil)) })
	}
	t.Run("mlx", func(t *testing.T) { provePurges(t, startPlugin(t, enginetest.MLX, "hybrid")) })
}

func TestPinnedPromptHitsWhereAnotherMissesAsEvictedAndGoesStaleWithItsModel(t *testing.T) {
	p := onLlamaCpp(t, "dense-a.gguf", fields{"cache": fields{"max_size": "8MiB", "eviction": "lru"}})
	config, pinned, loose := "--config="+p.ConfigPath, tinyTokens(80, 600), tinyTokens(81, 600)
	team, huge := filepath.Join(t.TempDir(), "team.txt"), filepath.Join(t.TempDir(), "huge.txt")
	must(t, os.WriteFile(team, []byte(pinned), 0o600))
	must(t, os.WriteFile(huge, []byte(tinyTokens(79, 4000)), 0o600))
	for want, args := range map[string][]string{"the store has only": {huge}, "has room for": {huge, "--pin", "huge"}} {
		out, err := exec.Command(rigtest.Binary, append([]string{"cache", "warm", config}, args...)...).CombinedOutput()
		if err == nil || !strings.Contains(string(out), want) {
			t.Errorf("warming more than the store holds gave %v, want %q: %s", err, want, out)
		}
	}
	wantOutput(t, "team", "cache", "warm", config, team, "--pin", "team")
	p.chat(t, p.conversation(loose, "hi"))
	for seed := range uint64(6) {
		p.chat(t, p.conversation(tinyTokens(100+seed, 900), "hi"))
	}
	crash(t, p.Rig, func() { wantOutput(t, "ready", "cache", "ls", config) })
	if hit := p.chat(t, p.conversation(pinned, tinyTokens(82, 10))); hit.record.Source != "disk" || hit.cached < 600 {
		t.Errorf("the pinned prompt gave %+v", hit.record)
	}
	lost := p.chat(t, p.conversation(loose, tinyTokens(83, 10))).expect(t, "restart", "none")
	if cause := gjson.GetBytes(p.stats(t).Raw, `recent.#(id=="`+lost.record.ID+`").miss.cause`).Str; cause != "evicted" {
		t.Errorf("a system prompt that the store evicted before the restart missed as %q", cause)
	}

	command := p.Backends[0].Command
	command[slices.Index(command, "-m")+1] = enginetest.Model(t, "dense-b.gguf")
	crash(t, p.Rig)
	wantOutput(t, "stale", "cache", "ls", config)
	must(t, p.Settle(t.Context()))
	p.Kill()
	if pin := gjson.Get(wantOutput(t, "team", "cache", "ls", config, "--json"), "0.pins.0"); pin.Get("state").Str != "stale" || pin.Get("tokens").Int() < 600 {
		t.Errorf("with no proxy running, the pin is %s", pin.Raw)
	}
	wantOutput(t, "Unpinned", "cache", "unpin", config, "team")
	wantRefusal(t, "no pin named", "cache", "unpin", config, "team")
}

func TestDailyWriteLimitHoldsThroughAKillAndIsLiftedBySIGHUP(t *testing.T) {
	const limit = 6 << 20
	p := onLlamaCpp(t, "dense-a.gguf", fields{"cache": fields{"max_daily_writes": "6MiB"}})
	figure := func(name string) int64 { return gjson.GetBytes(p.stats(t).Raw, "cache."+name).Int() }
	for seed := range uint64(5) {
		p.chat(t, p.conversation(tinyTokens(seed, 600), "hi"))
	}
	written := figure("bytes_written")
	crash(t, p.Rig)
	opening := p.conversation(tinyTokens(10, 300), "hi")
	first := p.chat(t, opening)
	if figure("saves_passed_over") != 1 || figure("daily_writes") < written || written < limit/2 {
		t.Fatalf("after %d bytes and a kill: %s", written, gjson.GetBytes(p.stats(t).Raw, "cache").Raw)
	}
	secondTurn := followUp(opening, first.text, "go on")
	p.chat(t, secondTurn)
	must(t, p.Forget(t.Context()))
	p.chat(t, secondTurn).expect(t, "warm", "disk")
	if written += figure("bytes_written"); written > limit {
		t.Errorf("%d bytes were written", written)
	}
	wantOutput(t, "1 saves passed over", "stats", "--url", p.URL)

	text, err := os.ReadFile(p.ConfigPath)
	must(t, err)
	must(t, os.WriteFile(p.ConfigPath, []byte(strings.Replace(string(text), "6MiB", "0B", 1)), 0o600))
	must(t, syscall.Kill(p.Proxy().PID(), syscall.SIGHUP))
	until(t, func() bool { return figure("max_daily_writes") == 0 })
	stranger := p.conversation(tinyTokens(11, 900), "hi")
	p.chat(t, stranger)
	must(t, p.Forget(t.Context()))
	p.chat(t, stranger).expect(t, "warm", "disk")
}

func TestCacheCommandsMakeNoStoreInAMistypedDirectory(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "cahce")
	for _, command := range [][]string{{"ls"}, {"verify"}, {"purge"}, {"compact"}, {"unpin", "team"}} {
		wantRefusal(t, "no cache directory "+dir, slices.Concat([]string{"cache", "--cache-dir", dir}, command)...)
	}
	if _, err := os.Stat(dir); err == nil {
		t.Error("the directory was made")
	}
}
