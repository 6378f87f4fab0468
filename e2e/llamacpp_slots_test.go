//go:build e2e

package e2e

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"rekindle/backend"
	"rekindle/backend/enginetest"
	"rekindle/bench/rig"
)

// infillFlags lend three of the tiny models' tokens to /infill.
var infillFlags = []string{"--override-kv", "tokenizer.ggml.fim_pre_token_id=int:0,tokenizer.ggml.fim_suf_token_id=int:1,tokenizer.ggml.fim_mid_token_id=int:3"}

func infillOf(context, typed string) object {
	return object{"input_extra": []object{{"text": context}}, "input_prefix": " aa", "input_suffix": " bb", "prompt": typed, "n_predict": 2}
}

func eitherWay(t *testing.T, test func(t *testing.T, who string)) {
	for _, who := range []string{byRekindle, byUser} {
		t.Run(who, func(t *testing.T) { test(t, who) })
	}
}

func TestNoKindOfPromptReusesAnotherSaltsTokens(t *testing.T) {
	const tokens = 300
	eitherWay(t, func(t *testing.T, who string) {
		flags := append([]string{"--metrics", "--no-warmup", "--mmproj", enginetest.Model(t, "projector.gguf")}, infillFlags...)
		r, engine := startEitherWay(t, who, enginetest.LlamaCpp(t, "dense-a.gguf", flags...), rig.Options{})
		for i, c := range []struct {
			api  string
			body func(text string) object
		}{
			{"/infill", func(text string) object { return infillOf(text, " cc") }},
			{"/completion", func(text string) object { return object{"prompt": text} }},
			{"/completion", func(text string) object { return object{"prompt": []string{text, " aa"}} }},
			{chatAPI, func(text string) object { return aboutPicture(text, picture(t, 32, red), " aa") }},
			{chatAPI, func(text string) object {
				return object{"messages": userSays(text), "id_slot": 0, "cache_prompt": true}
			}},
			{chatAPI, func(text string) object { return object{"messages": userSays(text), "n": 2} }},
		} {
			for _, salt := range []string{"first", "second"} {
				body, before := c.body(tinyText(uint64(i), tokens)), computedBy(t, engine.Client)
				body["cache_salt"] = salt
				post(t, r.URL, c.api, body)
				if computed := computedBy(t, engine.Client) - before; computed < tokens {
					t.Errorf("request %d, to %s: the engine computed only %d tokens for the %s salt", i, c.api, computed, salt)
				}
			}
		}
	})
}

func TestAnEditorsContextComesBackAfterKill9(t *testing.T) {
	for _, model := range []string{"dense-a.gguf", "hybrid.gguf"} {
		t.Run(model, func(t *testing.T) {
			r, context := startExactLlamaCpp(t, model, infillFlags...), tinyText(1, 600)
			post(t, r.URL, "/infill", infillOf(context, " cc"))
			must(t, r.Settle(t.Context()))
			want := post(t, r.URL, "/infill", infillOf(context, " cc dd"))
			crash(t, r)
			got := post(t, r.URL, "/infill", infillOf(context, " cc dd"))
			if got.Get("timings.cache_n").Int() < 500 || got.Get("content").Str != want.Get("content").Str {
				t.Errorf("got %q with %s, want %q", got.Get("content"), got.Get("timings"), want.Get("content"))
			}
		})
	}
}

func TestATurnIsSavedWhateverTakesItsSlotNext(t *testing.T) {
	r := startLlamaCpp(t, "dense-a.gguf", append([]string{"-np", "1", "--embeddings", "--pooling", "last"}, infillFlags...)...)
	var chats []transcript
	for i, next := range []func(chat transcript){
		func(transcript) { post(t, r.URL, "/infill", infillOf(" aa", " cc")) },
		func(transcript) { post(t, r.URL, "/v1/embeddings", object{"input": []string{" aa bb", " cc dd"}}) },
		func(transcript) { post(t, r.URL, "/v1/completions", object{"prompt": []string{" aa bb", " cc dd"}}) },
		// The same conversation with text put before its last message, as under a template that moves the tools.
		func(chat transcript) { chatWith(t, r, chat[:1].with("user", tinyText(9, 50)+chat[1].Content)) },
	} {
		chat := transcript{}.with("system", tinyText(uint64(i), 200)).with("user", tinyText(uint64(10+i), 200))
		chatWith(t, r, chat)
		next(chat)
		chats = append(chats, chat)
	}
	wantNoCacheTrouble(t, r)
	crash(t, r)
	for _, chat := range chats {
		chatWith(t, r, chat).is(t, "restart", "disk", 400)
	}
}

func forget(t *testing.T, r *rig.Rig) error {
	client := backend.NewClient(r.URL, "")
	defer client.Close()
	_, err := client.Post(t.Context(), "/admin/forget", object{})
	return err
}

func TestForgetLeavesNoPromptInMemoryOrSaysThatItCannot(t *testing.T) {
	eitherWay(t, func(t *testing.T, who string) {
		r, _ := startEitherWay(t, who, enginetest.LlamaCpp(t, "dense-a.gguf"), rig.Options{})
		for i := range uint64(6) {
			chatWith(t, r, userSays(tinyText(i, 200)))
		}
		must(t, forget(t, r))
		for i := range uint64(6) {
			chatWith(t, r, userSays(tinyText(i, 200))).is(t, "warm", "disk", 200)
		}
	})
	t.Run("a prompt that only the engine has", func(t *testing.T) {
		config := enginetest.LlamaCpp(t, "dense-a.gguf")
		startBare(t, config)
		secret := userSays(tinyText(1, 200))
		for _, chat := range []transcript{secret, userSays(tinyText(2, 200))} {
			post(t, config.URL, chatAPI, object{"messages": chat})
		}
		r := start(t, rig.Options{Backends: []backend.Config{{URL: config.URL}}})
		if err := forget(t, r); err == nil || !strings.Contains(err.Error(), fmt.Sprint(http.StatusConflict)) {
			t.Errorf("got %v, want a refusal", err)
		}
		if got := chatWith(t, r, secret); got.CachedTokens > 0 {
			t.Errorf("%d of its tokens were reused", got.CachedTokens)
		}
	})
}

func TestAnImageThatIsSlowToFetchHoldsUpNoOtherChat(t *testing.T) {
	asked, release := make(chan struct{}, 8), make(chan struct{})
	images := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {
		asked <- struct{}{}
		<-release
	}))
	defer images.Close()
	config := enginetest.LlamaCpp(t, "dense-a.gguf", "--no-warmup", "--mmproj", enginetest.Model(t, "projector.gguf"))
	r, _ := startEitherWay(t, byUser, config, rig.Options{})
	answered := make(chan struct{})
	go func() {
		defer close(answered)
		image := object{"type": "image_url", "image_url": object{"url": images.URL}}
		_, _ = backend.NewClient(r.URL, "").Post(t.Context(), chatAPI, object{"messages": []object{{"role": "user", "content": []object{image}}}}) // it is no image
	}()
	<-asked
	chatWith(t, r, userSays(" hello"))
	select {
	case <-answered:
		t.Error("the chat waited until the engine gave up on the image")
	default:
	}
	close(release)
	<-answered
}
