//go:build e2e

package e2e

import (
	"bytes"
	"fmt"
	"maps"
	"net/http"
	"os/exec"
	"slices"
	"testing"

	"github.com/tidwall/gjson"

	"rekindle/backend"
	"rekindle/backend/enginetest"
	"rekindle/backend/process"
	"rekindle/bench/rig"
)

// withoutLauncher runs the bare engine's command in place of `rekindle engine`.
func withoutLauncher(config backend.Config, command ...string) backend.Config {
	from, to := slices.Index(config.Command, binary), slices.Index(config.Command, "--")+1
	config.Command = slices.Concat(config.Command[:from], command, config.Command[to:])
	return config
}

func withDiskKV(config backend.Config, kind string) backend.Config {
	config.Command = slices.Insert(slices.Clone(config.Command), slices.Index(config.Command, "--"), "--disk-kv", kind)
	return config
}

func TestMLXKeepsKVAndNeverAnswersFromTheWrongKV(t *testing.T) {
	p := startPlugin(t, enginetest.MLX, "dense-a")
	provePlugin(t, p, func(t *testing.T) {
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
	})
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
	config := enginetest.MLX(t, binary, p.model)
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
	config := enginetest.MLX(t, binary, p.model)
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
	config := enginetest.MLX(t, binary, p.model)
	config = withoutLauncher(config, "HF_HUB_CACHE="+t.TempDir(), enginetest.Tool(t, "mlx/bin/mlx_lm.server"))
	p.Rig = start(t, rig.Options{Backends: []backend.Config{config}})
	body := p.conversation(tinyTokens(1, 600), "hi")
	p.chat(t, body).expect(t, "cold", "none")
	p.chat(t, body).expect(t, "prefix", "memory")
	must(t, p.Restart(t.Context()))
	p.chat(t, body).expect(t, "restart", "none")
	out, err := exec.Command(binary, "doctor", "--config", p.ConfigPath).CombinedOutput()
	if err == nil || !bytes.Contains(out, []byte("rekindle engine mlx")) {
		t.Errorf("doctor gave %v: %s", err, out)
	}
}
