//go:build e2e

package e2e

import (
	"bytes"
	"fmt"
	"os/exec"
	"slices"
	"testing"

	"rekindle/backend"
	"rekindle/backend/enginetest"
	"rekindle/backend/process"
	"rekindle/bench/rig"
)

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
		t.Run("a seeded request, which is served alone, is kept too", func(t *testing.T) {
			body := p.conversation(tinyTokens(21, 600), "hi", fields{"seed": 1})
			want := p.chat(t, body)
			must(t, p.Forget(t.Context()))
			p.chat(t, body).expect(t, "warm", "disk").sameAs(t, want)
		})
	})
}

func TestMLXModelsThatCannotBeTrimmedSurviveKill9AtTheirBoundaries(t *testing.T) {
	for _, model := range []string{"hybrid", "sliding"} {
		t.Run(model, func(t *testing.T) {
			p, system := startPlugin(t, enginetest.MLX, model), tinyTokens(1, 1000)
			first := p.conversation(system, tinyTokens(2, 30))
			want := p.chat(t, first).expect(t, "cold", "none")
			must(t, p.Restart(t.Context()))
			p.chat(t, first).expect(t, "restart", "disk").sameAs(t, want)

			next := p.conversation(system, tinyTokens(2, 30))
			next["messages"] = append(next["messages"].([]fields),
				fields{"role": "assistant", "content": want.text}, fields{"role": "user", "content": "more"})
			for _, body := range []fields{next, p.conversation(system, tinyTokens(3, 30))} {
				must(t, p.Forget(t.Context()))
				p.chat(t, body).expect(t, "warm", "disk").sameAs(t, p.unshared(t, body))
			}
		})
	}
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
	config.Command = slices.Insert(config.Command, slices.Index(config.Command, "--"), "--disk-kv", "q4")
	p.Rig = start(t, rig.Options{Backends: []backend.Config{config}})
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
	p.chat(t, body)
	want := p.chat(t, body).expect(t, "prefix", "memory")
	must(t, p.Restart(t.Context()))
	p.chat(t, body).expect(t, "restart", "disk").sameAs(t, want)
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
	config.Command = slices.Replace(config.Command, slices.Index(config.Command, binary), slices.Index(config.Command, "--")+1,
		"HF_HUB_CACHE="+t.TempDir(), enginetest.Tool(t, "mlx/bin/mlx_lm.server"))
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
