package prompt

import (
	"context"
	"encoding/json"
	"slices"
	"strings"
	"sync"

	"github.com/tidwall/gjson"

	"rekindle/backend/llamacpp/internal/client"
	"rekindle/cache"
)

// Kind is the form of a request's prompt.
type Kind int

// The kinds.
const (
	Chat Kind = iota
	Completion
	Infill
)

// KindOf goes by the request's route.
func KindOf(path string) Kind {
	switch path {
	case "/v1/completions", "/completion":
		return Completion
	case "/infill":
		return Infill
	}
	return Chat
}

// Reader reads the prompts of one run of one model. It is safe for concurrent use.
type Reader struct {
	Server      client.Server
	Props       client.Props
	Store       cache.KV
	Fingerprint string
	Projector   string // a digest of what turns an image into KV
	Batch       int    // the engine's --batch-size, to which it cuts an infill's text

	parts parts

	mu         sync.Mutex
	tails      map[string]int // by the template's options
	expansions map[string]expansion
}

// Rendering is a request as the engine's template and tokenizer make it: stretches of text, with a file between each two.
// It is empty for a list of prompts, and for a request that the engine is about to refuse.
type Rendering struct {
	texts  [][]int32
	files  []string // each one's SHA-256; "" for one that the engine fetches itself
	infill *infill  // in place of the others
}

// Length is how many tokens its texts have.
func (r Rendering) Length() (tokens int) {
	for _, text := range r.texts {
		tokens += len(text)
	}
	return tokens
}

// Leading is the tokens before its first file.
func (r Rendering) Leading() []int32 {
	if len(r.texts) == 0 {
		return nil
	}
	return r.texts[0]
}

// Render has the engine tokenize a request. It fails only if the engine does not answer.
// Here and below, scope names those who may share the work, such as one tenant.
func (r *Reader) Render(ctx context.Context, scope string, kind Kind, body []byte, fields client.Object) (rendered Rendering, err error) {
	switch kind {
	case Chat:
		rendered, err = r.renderChat(ctx, scope, body)
	case Completion:
		rendered, err = r.renderCompletion(ctx, scope, fields["prompt"])
	case Infill:
		rendered.infill, err = r.renderInfill(ctx, fields)
	}
	if client.Refused(err) {
		return Rendering{}, nil
	}
	return rendered, err
}

// Prompt gives a rendering's tokens, as far as they can be told. It may read the store. What has
// been learned of images is kept in the namespace media, so that no tenant can tell another's images.
func (r *Reader) Prompt(ctx context.Context, media cache.Namespace, rendered Rendering) Prompt {
	switch {
	case rendered.infill != nil:
		return r.infillPrompt(rendered.infill)
	case rendered.texts == nil:
		return Prompt{Partial: true}
	}
	return r.withMedia(ctx, media, rendered)
}

// Learn takes from a slot's content what Prompt could not tell of a rendering. counted is the engine's count of
// the prompt, or -1. What is learned of images reaches the disk only if keep is set, and is exported and purged with the request's conversation.
func (r *Reader) Learn(requestID string, media cache.Namespace, rendered Rendering, made Prompt, counted int, keep bool) {
	if rendered.infill != nil {
		r.learnFrame(rendered.infill, made.Tokens, counted)
	} else {
		r.learnMedia(requestID, media, rendered, made, keep)
	}
}

// Count is how many prompts a completion's prompt field holds. A list with a token in it is one prompt.
func Count(field gjson.Result) int {
	if !field.IsArray() || slices.ContainsFunc(field.Array(), func(part gjson.Result) bool { return part.Type == gjson.Number }) {
		return 1
	}
	return max(len(field.Array()), 1)
}

func (r *Reader) renderCompletion(ctx context.Context, scope string, text gjson.Result) (Rendering, error) {
	if Count(text) > 1 {
		return Rendering{}, nil
	}
	if text.IsArray() && text.Get("#").Int() == 1 && text.Get("0").Type != gjson.Number {
		text = text.Get("0")
	}
	if text.IsObject() {
		object := client.ReadObject(text.Raw)
		if text = object["prompt_string"]; object["multimodal_data"].Exists() {
			var files []string
			for _, file := range object["multimodal_data"].Array() {
				files = append(files, fileHash(file.Str))
			}
			return r.renderText(ctx, scope, text.Str, files)
		}
	}
	if text.Type == gjson.String {
		return r.renderText(ctx, scope, text.Str, nil)
	}
	if !text.IsArray() {
		return Rendering{}, nil
	}
	tokens, err := r.Server.Tokenize(ctx, json.RawMessage(text.Raw), true)
	if err != nil || slices.ContainsFunc(tokens, func(token int32) bool { return token < 0 }) {
		return Rendering{}, err
	}
	return Rendering{texts: [][]int32{tokens}}, nil
}

func (r *Reader) renderChat(ctx context.Context, scope string, chat []byte) (Rendering, error) {
	chat, files := withoutFiles(chat)
	text, err := r.Server.ApplyTemplate(ctx, chat)
	if err != nil {
		return Rendering{}, err
	}
	return r.renderText(ctx, scope, text, files)
}

// renderText tokenizes a text that has the engine's marker in the place of each file.
func (r *Reader) renderText(ctx context.Context, scope, text string, files []string) (Rendering, error) {
	texts := []string{text}
	if len(files) > 0 {
		texts = strings.Split(text, r.Props.MediaMarker)
	}
	if len(texts) != len(files)+1 {
		return Rendering{}, nil
	}
	rendered := Rendering{files: files}
	for i, text := range texts {
		tokens, err := r.tokenize(ctx, scope, text, i == 0)
		if err != nil {
			return Rendering{}, err
		}
		rendered.texts = append(rendered.texts, tokens)
	}
	return rendered, nil
}

// recall returns what remember has put in one of the Reader's maps.
func recall[V any](r *Reader, known *map[string]V, key string) (V, bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	value, ok := (*known)[key]
	return value, ok
}

// remember begins the map anew when it is full.
func remember[V any](r *Reader, known *map[string]V, most int, key string, value V) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if *known == nil || len(*known) >= most {
		*known = map[string]V{}
	}
	(*known)[key] = value
}
