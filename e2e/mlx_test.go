//go:build e2e

package e2e

import (
	"bytes"
	byteorder "encoding/binary"
	"encoding/json"
	"fmt"
	"maps"
	"math"
	"math/rand/v2"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/tidwall/gjson"

	"rekindle/backend"
	"rekindle/backend/enginetest"
	"rekindle/backend/process"
	"rekindle/bench/rig"
	"rekindle/bench/rig/rigtest"
)

// withoutLauncher runs the bare engine's command in place of `rekindle engine`.
func withoutLauncher(config backend.Config, command ...string) backend.Config {
	from, to := slices.Index(config.Command, rigtest.Binary), slices.Index(config.Command, "--")+1
	config.Command = slices.Concat(config.Command[:from], command, config.Command[to:])
	return config
}

func bareMLX(t testing.TB, model string, flags ...string) backend.Config {
	return withoutLauncher(enginetest.MLX(t, rigtest.Binary, model, flags...), "HF_HUB_CACHE="+t.TempDir(), enginetest.Tool(t, "mlx/bin/mlx_lm.server"))
}

func withDiskKV(config backend.Config, kind string) backend.Config {
	config.Command = slices.Insert(slices.Clone(config.Command), slices.Index(config.Command, "--"), "--disk-kv", kind)
	return config
}

func TestMLXKeepsKVAndNeverAnswersFromTheWrongKV(t *testing.T) {
	p := startPlugin(t, enginetest.MLX, "dense-a")
	provePlugin(t, p, func(t *testing.T) {
		t.Run("the dashboard shows its hits and failures", func(t *testing.T) { proveDashboard(t, p) })
		t.Run("a stray model name costs the loaded model nothing", func(t *testing.T) {
			body := p.conversation(tinyTokens(20, 600), "hi")
			want := p.chat(t, body)
			body["model"] = "nobody/nothing"
			if _, err := postForReply(p.URL+"/v1/chat/completions", body, nil); err == nil {
				t.Error("a model that does not exist answered")
			}
			body["model"] = "gpt-4o"
			p.chat(t, body).expect(t, "prefix", "memory").sameAs(t, want)
		})
		t.Run("a chat's tokens are counted without a prefill", func(t *testing.T) {
			body := p.conversation(tinyTokens(22, 100), "hi")
			reply, _ := callOK(t, http.MethodPost, p.Backends[0].URL+"/v1/chat/completions/input_tokens", body)
			if got := p.chat(t, body); gjson.Get(reply, "input_tokens").Int() != int64(got.prompt) || got.cached > 10 {
				t.Errorf("counting gave %s, and the chat after it %+v", reply, got)
			}
		})
		t.Run("a seeded request, which is served alone, is kept too", func(t *testing.T) {
			body := p.conversation(tinyTokens(21, 600), "hi", fields{"seed": 1})
			want := p.chat(t, body)
			must(t, p.Forget(t.Context()))
			p.chat(t, body).expect(t, "warm", "disk").sameAs(t, want)
		})
		t.Run("penalties see the restored part of a prompt", func(t *testing.T) {
			for _, alone := range []fields{nil, {"seed": 1}} {
				body := p.conversation(tinyTokens(23+uint64(len(alone)), 600), "hi", alone, fields{"presence_penalty": 100, "presence_context_size": 1000})
				want := p.chat(t, body).expect(t, "cold", "none")
				must(t, p.Forget(t.Context()))
				p.chat(t, body).expect(t, "warm", "disk").sameAs(t, want)
			}
		})
		t.Run("a last message from the assistant is continued", func(t *testing.T) {
			body := p.conversation(tinyTokens(25, 100), "hi")
			const word = len(" xy")
			want := p.chat(t, body).text
			start := want[:len(want)-5*word]
			// The server may have stripped the space from the reply's first word.
			body["messages"] = []fields{{"role": "user", "content": "hi"}, {"role": "assistant", "content": " " + strings.TrimSpace(start)}}
			body["system"], body["max_tokens"] = tinyTokens(25, 100), 5
			if got := p.send(t, "/v1/messages", body).text; strings.TrimSpace(got) != strings.TrimSpace(want[len(start):]) {
				t.Errorf("%q went on with %q, want %q", start, got, want)
			}
		})
	})
}

// writeAdapter writes a LoRA adapter with random weights for the tiny models.
func writeAdapter(t *testing.T, dir string, seed uint64) {
	const layers, width, valueWidth, rank = 4, 256, 128, 4
	random, header, data := rand.New(rand.NewPCG(seed, 0)), fields{}, []byte(nil)
	for layer := range layers {
		for i, shape := range [][]int{{width, rank}, {rank, valueWidth}} {
			start := len(data)
			for range shape[0] * shape[1] {
				data = byteorder.LittleEndian.AppendUint32(data, math.Float32bits(float32(random.NormFloat64()/8)))
			}
			name := fmt.Sprintf("model.layers.%d.self_attn.v_proj.lora_%c", layer, 'a'+i)
			header[name] = fields{"dtype": "F32", "shape": shape, "data_offsets": []int{start, len(data)}}
		}
	}
	outline, err := json.Marshal(header)
	must(t, err)
	config, err := json.Marshal(fields{"num_layers": layers, "lora_parameters": fields{"rank": rank, "scale": 2, "dropout": 0, "keys": []string{"self_attn.v_proj"}}})
	must(t, err)
	must(t, os.WriteFile(filepath.Join(dir, "adapter_config.json"), config, 0o600))
	must(t, os.WriteFile(filepath.Join(dir, "adapters.safetensors"), slices.Concat(byteorder.LittleEndian.AppendUint64(nil, uint64(len(outline))), outline, data), 0o600))
}

func TestMLXKeepsKVForEachAdapterThatARequestNames(t *testing.T) {
	p, adapter := startPlugin(t, enginetest.MLX, "dense-a"), t.TempDir()
	writeAdapter(t, adapter, 1)
	plain := p.conversation(tinyTokens(1, 600), "hi")
	adapted := p.conversation(tinyTokens(1, 600), "hi", fields{"adapters": adapter})
	wantOwnKV := func(got, other pluginReply) pluginReply {
		t.Helper()
		if got.cached != 0 || got.text == other.text {
			t.Errorf("got %+v, want no cached token and another reply than %q", got, other.text)
		}
		return got
	}
	base := p.chat(t, plain)
	want := wantOwnKV(p.chat(t, adapted), base)
	must(t, p.Restart(t.Context()))
	p.chat(t, plain).expect(t, "restart", "disk").sameAs(t, base)
	p.chat(t, adapted).expect(t, "restart", "disk").sameAs(t, want)
	adapted["model"] = "default_model"
	p.chat(t, adapted).sameAs(t, want)

	p.chat(t, plain).sameAs(t, base) // which unloads the adapter
	writeAdapter(t, adapter, 2)
	wantOwnKV(p.chat(t, adapted), want)
	wantNoCacheTrouble(t, p.Rig)
}

func TestPrewarmingLeavesTheModelThatAClientChoseLoaded(t *testing.T) {
	p := startPlugin(t, enginetest.MLX, "dense-a")
	body := p.conversation(tinyTokens(1, 600), "hi", fields{"model": enginetest.Model(t, "dense-b")})
	want := p.chat(t, body)
	must(t, p.Forget(t.Context()))
	must(t, p.Settle(t.Context()))
	p.KillProxy()
	p.Prewarm = true
	must(t, p.Launch(t.Context()))
	// With the engine's memory empty, only prewarming the right model spares the request its restore.
	got := p.chat(t, body).expect(t, "warm", "disk")
	if got.sameAs(t, want); got.record.Restore > 0 {
		t.Errorf("it was not prewarmed: %+v", got.record)
	}
}

func TestMLXStoresQ4InUnderThreeTenthsOfFloat16(t *testing.T) {
	p := pluginRig{model: enginetest.Model(t, "dense-a")}
	config := enginetest.MLX(t, rigtest.Binary, p.model)
	p.Rig = start(t, rig.Options{Backends: []backend.Config{withDiskKV(config, "q4")}})
	proveQ4(t, p)
}

func proveQ4(t *testing.T, p pluginRig) {
	body := p.conversation(tinyTokens(1, 1000), "hi")
	const float16BytesPerToken = 2048
	tokens := p.chat(t, body).prompt + 8
	if share := float64(p.stats(t).Cache.BytesWritten) / float64(tokens*float16BytesPerToken); share > 0.3 {
		t.Errorf("Q4 took %.3f of float16's bytes", share)
	}
	must(t, p.Restart(t.Context()))
	p.chat(t, body).expect(t, "restart", "disk")
}

func TestMLXKeepsAQuantizedLiveCache(t *testing.T) {
	p := startPlugin(t, enginetest.MLX, "dense-a", "--kv-bits", "8", "--quantized-kv-start", "500")
	body := p.conversation(tinyTokens(1, 1000), "hi")
	tokens := p.chat(t, body).prompt + 8
	// 8 bits a value, and a float32 scale and bias for each 64. Unquantized, a token takes 4,096 bytes.
	const bytesPerToken = 1024 + 1024/64*8
	if written := int(p.stats(t).Cache.BytesWritten); written < tokens*bytesPerToken || written > tokens*bytesPerToken*11/10 {
		t.Errorf("a token took %d bytes, want %d", written/tokens, bytesPerToken)
	}
	want := p.chat(t, body).expect(t, "prefix", "memory")
	must(t, p.Restart(t.Context()))
	p.chat(t, body).expect(t, "restart", "disk").sameAs(t, want)
}

func TestMLXKeepsADraftModelsKVBesideTheModels(t *testing.T) {
	// As its own draft, a model accepts every token, which leaves the draft's cache furthest behind.
	p := startPlugin(t, enginetest.MLX, "dense-a", "--draft-model", enginetest.Model(t, "dense-a"))
	first := p.conversation(tinyTokens(1, 600), "hi")
	want := p.chat(t, first).expect(t, "cold", "none")
	const bytesPerToken = 2 * 4096
	if written := int(p.stats(t).Cache.BytesWritten); written < want.prompt*bytesPerToken {
		t.Errorf("a token took %d bytes, too few for both models", written/want.prompt)
	}
	must(t, p.Forget(t.Context()))
	p.chat(t, first).expect(t, "warm", "disk").sameAs(t, want)
	next := withTurns(first, fields{"role": "assistant", "content": want.text}, fields{"role": "user", "content": "more"})
	must(t, p.Restart(t.Context()))
	p.chat(t, next).expect(t, "restart", "disk").sameAs(t, p.unshared(t, next))
	wantNoCacheTrouble(t, p.Rig)

	p.Kill()
	command := p.Backends[0].Command
	command[slices.Index(command, "--draft-model")+1] = enginetest.Model(t, "dense-b")
	must(t, p.Launch(t.Context()))
	p.chat(t, first).expect(t, "cold", "none").sameAs(t, want)
	must(t, p.Forget(t.Context()))
	p.chat(t, next).expect(t, "warm", "disk").sameAs(t, p.unshared(t, next))
	wantNoCacheTrouble(t, p.Rig)
}

// withTurns is a copy of a chat, with more messages.
func withTurns(body fields, messages ...fields) fields {
	body = maps.Clone(body)
	body["messages"] = slices.Concat(body["messages"].([]fields), messages)
	return body
}

func TestAPluginThatStartedFirstFindsTheProxyOverTCP(t *testing.T) {
	port, err := process.FreePort()
	must(t, err)
	address, token := fmt.Sprint("127.0.0.1:", port), "0123456789abcdef"
	p := pluginRig{model: enginetest.Model(t, "dense-a")}
	config := enginetest.MLX(t, rigtest.Binary, p.model)
	engine, err := process.Start(process.Spec{Command: config.Command, Env: []string{"REKINDLE_STORE=tcp://" + address, "REKINDLE_TOKEN=" + token}})
	must(t, err)
	defer engine.Kill()
	p.Rig = start(t, rig.Options{
		Backends: []backend.Config{{URL: config.URL}},
		Settings: fields{"plugins": fields{"listen": address, "token": token}},
	})
	body := p.conversation(tinyTokens(1, 600), "hi")
	want := p.chat(t, body)
	must(t, p.Forget(t.Context()))
	p.chat(t, body).expect(t, "warm", "disk").sameAs(t, want)
}

func TestMLXWithoutThePluginIsTimedAndDoctorNamesTheLauncher(t *testing.T) {
	p := pluginRig{model: enginetest.Model(t, "dense-a")}
	p.Rig = start(t, rig.Options{Backends: []backend.Config{bareMLX(t, p.model)}})
	body := p.conversation(tinyTokens(1, 600), "hi")
	p.chat(t, body).expect(t, "cold", "none")
	p.chat(t, body).expect(t, "prefix", "memory")
	must(t, p.Restart(t.Context()))
	p.chat(t, body).expect(t, "restart", "none")
	out, err := exec.Command(rigtest.Binary, "doctor", "--config", p.ConfigPath).CombinedOutput()
	if err == nil || !bytes.Contains(out, []byte("rekindle engine mlx")) {
		t.Errorf("doctor gave %v: %s", err, out)
	}
}
