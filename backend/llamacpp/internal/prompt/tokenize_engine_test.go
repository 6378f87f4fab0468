//go:build e2e

package prompt

import (
	"math/rand/v2"
	"net/http/httputil"
	"net/url"
	"os/exec"
	"strings"
	"testing"

	"rekindle/backend"
	"rekindle/backend/enginetest"
	"rekindle/bench/rig/rigtest"
)

func TestConversationsGetTheEnginesOwnTokensFromAFractionOfTheirText(t *testing.T) {
	const setting = "tokenizer.ggml.add_"
	odd := []string{" ", "\n", "\n\n", "  ", "é", "雨", "<", "|>", "<|im_", "<|im_start|>", "<|im_end|>", "</s>", "'s", "1234"}
	for name, flags := range map[string][]string{
		"plain":                         nil,
		"with a prefix and an opening":  {"--override-kv", setting + "space_prefix=bool:true," + setting + "bos_token=bool:true"},
		"with a token added to the end": {"--override-kv", setting + "eos_token=bool:true,tokenizer.ggml.eos_token_id=int:2"},
	} {
		t.Run(name, func(t *testing.T) {
			config := enginetest.LlamaCpp(t, "dense-a.gguf", flags...)
			engine := exec.CommandContext(t.Context(), config.Command[0], config.Command[1:]...)
			rigtest.Must(t, engine.Start())
			t.Cleanup(func() { _ = engine.Wait() }) // the test's end kills it
			direct := backend.NewClient(config.URL, "")
			rigtest.Until(t, func() bool { _, err := direct.Get(t.Context(), "/health"); return err == nil })
			direct.Close()
			target, err := url.Parse(config.URL)
			rigtest.Must(t, err)
			r := newCountingReader(t, &httputil.ReverseProxy{Rewrite: func(r *httputil.ProxyRequest) { r.SetURL(target); r.Out.Close = true }})

			random := rand.New(rand.NewPCG(1, 2))
			chats := []string{"<|im_start|>system\n" + rigtest.TinyText(1, 4000) + "<|im_end|>\n"}
			sent, whole := 0, 0
			for range 100 {
				var message strings.Builder
				for range random.IntN(12) {
					message.WriteString(odd[random.IntN(len(odd))] + rigtest.TinyText(random.Uint64(), random.IntN(3)))
				}
				chat := chats[max(0, len(chats)-1-random.IntN(3))] + "<|im_start|>user\n" + message.String() + "<|im_end|>\n"
				chats = append(chats, chat)
				sent, whole = sent+r.check(t, "", chat+"<|im_start|>assistant\n"), whole+len(chat)
			}
			if sent > whole/10 {
				t.Errorf("%d bytes were sent for %d of text", sent, whole)
			}
		})
	}
}
