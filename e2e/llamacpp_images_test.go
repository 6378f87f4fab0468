//go:build e2e

package e2e

import (
	"bytes"
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"image"
	"image/color"
	"image/draw"
	"image/png"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/tidwall/gjson"

	"rekindle/backend/enginetest"
)

// picture is a PNG file in base64: a coloured square on white.
func picture(t testing.TB, side int, fill color.Color) string {
	t.Helper()
	canvas := image.NewRGBA(image.Rect(0, 0, side, side))
	draw.Draw(canvas, canvas.Bounds(), image.White, image.Point{}, draw.Src)
	draw.Draw(canvas, canvas.Bounds().Inset(side/8), image.NewUniform(fill), image.Point{}, draw.Src)
	var file bytes.Buffer
	must(t, png.Encode(&file, canvas))
	return base64.StdEncoding.EncodeToString(file.Bytes())
}

var red, blue = color.RGBA{R: 255, A: 255}, color.RGBA{B: 255, A: 255}

func aboutPicture(before, picture, question string) object {
	return object{"messages": []object{{"role": "user", "content": []object{
		{"type": "text", "text": before},
		{"type": "image_url", "image_url": object{"url": "data:image/png;base64," + picture}},
		{"type": "text", "text": question},
	}}}}
}

// screenshot is a tool's call and its result, in the Messages API.
func screenshot(t testing.TB, fill color.Color) []object {
	shot := object{"type": "image", "source": object{"type": "base64", "media_type": "image/png", "data": picture(t, 32, fill)}}
	return []object{
		{"role": "assistant", "content": []object{{"type": "tool_use", "id": "t", "name": "shot", "input": object{}}}},
		{"role": "user", "content": []object{{"type": "tool_result", "tool_use_id": "t", "content": []object{shot}}}},
	}
}

func TestAnImagesKVComesBackForThatImageAlone(t *testing.T) {
	for model, projector := range map[string]string{"dense-a.gguf": "projector.gguf", "sliding.gguf": "projector.gguf", "qwen35.gguf": "qwen35-projector.gguf"} {
		t.Run(model, func(t *testing.T) {
			r := startLlamaCpp(t, model, "--mmproj", enginetest.Model(t, projector), "--no-warmup")
			const before = 300
			ask := func(fill color.Color) gjson.Result {
				body := aboutPicture(tinyText(1, before), picture(t, 160, fill), tinyText(2, 30))
				body["messages"] = slices.Insert(body["messages"].([]object), 0, object{"role": "system", "content": tinyText(3, before)})
				return post(t, r.URL, chatAPI, body)
			}
			cold := ask(red)
			hit, all := ask(red), int(cold.Get("usage.prompt_tokens").Int())

			crash(t, r)
			if got := ask(red); cachedOf(got) < all-4 || textOf(got) != textOf(hit) {
				t.Errorf("the same image: %q with %d of %d tokens cached, want %q", textOf(got), cachedOf(got), all, textOf(hit))
			}
			crash(t, r)
			if got := ask(blue); cachedOf(got) < before || cachedOf(got) > all-90 || textOf(got) == textOf(hit) {
				t.Errorf("another image: %q with %d of %d tokens cached", textOf(got), cachedOf(got), all)
			}
			wantNoCacheTrouble(t, r)
		})
	}
}

func TestAConversationIsExportedAndPurgedWithItsImages(t *testing.T) {
	for model, projector := range map[string]string{"dense-a.gguf": "projector.gguf", "qwen35.gguf": "qwen35-projector.gguf"} {
		t.Run(model, func(t *testing.T) {
			r := startLlamaCpp(t, model, "--mmproj", enginetest.Model(t, projector), "--no-warmup")
			ask := func(fill color.Color) gjson.Result {
				return post(t, r.URL, chatAPI, aboutPicture(tinyText(1, 300), picture(t, 160, fill), tinyText(2, 200)))
			}
			ask(blue)
			want := ask(red)
			id, file := gjson.GetBytes(settledStats(t, r).Raw, "recent.0.id").Str, filepath.Join(t.TempDir(), "chat.kv")
			wantOutput(t, "Exported", "cache", "export", "--conversation", id, file, "--config", r.ConfigPath)
			stored := func(fill color.Color, path string) bool {
				png, _ := base64.StdEncoding.DecodeString(picture(t, 160, fill))
				content, err := os.ReadFile(path)
				must(t, err)
				return hasInBase64(content, fmt.Appendf(nil, "%x", sha256.Sum256(png)))
			}
			if !stored(red, file) || stored(blue, file) {
				t.Error("the file must name its own image, and no other")
			}
			wantOutput(t, "", "cache", "purge", "--conversation", id, "--config", r.ConfigPath)
			if kv := filepath.Join(r.StoreDir, "kv.db"); stored(red, kv) || !stored(blue, kv) {
				t.Error("the purge must take the conversation's image, and no other")
			}

			crash(t, r, func() {
				must(t, os.RemoveAll(r.StoreDir))
				wantOutput(t, "Imported", "cache", "import", file, "--config", r.ConfigPath)
			})
			if got, all := ask(red), int(want.Get("usage.prompt_tokens").Int()); cachedOf(got) < all-4 || textOf(got) != textOf(want) {
				t.Errorf("got %q with %d of %d tokens cached, want %q", textOf(got), cachedOf(got), all, textOf(want))
			}
		})
	}
}

// hasInBase64 finds a text within longer data that has been encoded, wherever in that it began.
func hasInBase64(encoded, text []byte) bool {
	return slices.ContainsFunc([]int{0, 1, 2}, func(from int) bool {
		return bytes.Contains(encoded, base64.StdEncoding.AppendEncode(nil, text[from:from+(len(text)-from)/3*3]))
	})
}

func TestAnAgentsConversationIsSavedPastItsScreenshots(t *testing.T) {
	r := startLlamaCpp(t, "dense-a.gguf", "--mmproj", enginetest.Model(t, "projector.gguf"), "--chat-template-file", enginetest.Model(t, "tools-template.jinja"))
	messages := []object{{"role": "user", "content": tinyText(1, 300)}}
	ask := func() gjson.Result { return post(t, r.URL, messagesAPI, object{"messages": messages}) }
	for _, fill := range []color.Color{red, red, blue} {
		messages = append(messages, screenshot(t, fill)...)
		ask()
	}
	hit := ask()
	wantNoCacheTrouble(t, r)
	crash(t, r)
	if got := ask(); cachedOf(got) != cachedOf(hit) || textOf(got) != textOf(hit) {
		t.Errorf("got %q with %d tokens cached; from memory, %q with %d", textOf(got), cachedOf(got), textOf(hit), cachedOf(hit))
	}

	crash(t, r, func() {
		r.Backends[0].Command = append(r.Backends[0].Command, "--mmproj", enginetest.Model(t, "projector-b.gguf"))
	})
	if got := cachedOf(ask()); got < 300 || got > cachedOf(hit)-3*64 {
		t.Errorf("with another projector, %d tokens were cached, of which only the first text's may be", got)
	}
}
