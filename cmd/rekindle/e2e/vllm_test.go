//go:build e2e

package e2e

import (
	"bytes"
	"os/exec"
	"regexp"
	"testing"

	"rekindle/backend"
	"rekindle/backend/enginetest"
)

func TestVLLMKeepsKVAndNeverAnswersFromTheWrongKV(t *testing.T) {
	// Prefill goes in chunks, and the pool is too small for four long requests.
	p := startPlugin(t, enginetest.VLLM, "dense-a", "--max-num-batched-tokens", "512", "--num-gpu-blocks-override", "150")
	provePlugin(t, p, func(t *testing.T) {
		t.Run("those concurrent requests were preempted", func(t *testing.T) {
			metrics, err := backend.NewClient(p.Backends[0].URL, "").Get(t.Context(), "/metrics")
			must(t, err)
			if !regexp.MustCompile(`(?m)^vllm:num_preemptions_total\S* [1-9]`).Match(metrics) {
				t.Error("vLLM counts no preemption")
			}
		})
		for path, body := range map[string]fields{
			"/v1/responses": {"input": tinyTokens(20, 600), "max_output_tokens": 8},
			"/v1/messages":  {"messages": []fields{{"role": "user", "content": tinyTokens(21, 600)}}, "max_tokens": 8},
		} {
			t.Run(path+" carries the ticket and the salt", func(t *testing.T) {
				body["model"], body["temperature"], body["cache_salt"] = p.model, 0, "a"
				want := p.send(t, path, body).expect(t, "cold", "none")
				must(t, p.Forget(t.Context()))
				p.send(t, path, body).expect(t, "warm", "disk").sameAs(t, want)
				body["cache_salt"] = "b"
				p.send(t, path, body).expect(t, "cold", "none")
			})
		}
	})
}

func TestVLLMRestoresEachTensorParallelRanksOwnShare(t *testing.T) {
	p := startPlugin(t, enginetest.VLLM, "dense-a", "--tensor-parallel-size", "2")
	body := p.conversation(tinyTokens(1, 600), "hi")
	want := p.chat(t, body).expect(t, "cold", "none")
	must(t, p.Forget(t.Context()))
	p.unshared(t, p.conversation(tinyTokens(2, 600), "hi"))
	p.chat(t, body).expect(t, "warm", "disk").sameAs(t, want)
}

func TestVLLMStartsWithAHybridModelAndDeclinesIt(t *testing.T) {
	p := startPlugin(t, enginetest.VLLM, "hybrid", "--dtype", "bfloat16")
	body := p.conversation(tinyTokens(1, 600), "hi")
	want := p.chat(t, body).expect(t, "cold", "none")
	must(t, p.Forget(t.Context()))
	p.chat(t, body).expect(t, "cold", "none").sameAs(t, want)
	out, err := exec.Command(binary, "doctor", "--config", p.ConfigPath).CombinedOutput()
	if err == nil || !bytes.Contains(out, []byte("only full attention")) {
		t.Errorf("doctor gave %v: %s", err, out)
	}
}
