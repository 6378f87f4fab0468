package llamacpp

import (
	"context"
	"encoding/json"
	"slices"
	"strings"

	"github.com/tidwall/gjson"

	"rekindle/cache"
)

const (
	pathCompletions = "/v1/completions"
	pathResponses   = "/v1/responses"
	pathMessages    = "/v1/messages"

	// maxTokenBytes is far more text than an average token stands for.
	maxTokenBytes = 32
)

// prompt is a run of tokens. The positions of an image or a sound hold negative numbers that stand for its content.
type prompt struct {
	tokens []int32
	media  []chunk
	// partial means that the request goes on with an image whose positions are not known.
	partial bool
}

// whole shortens a prefix that ends within a chunk, which the engine takes or leaves as one.
func (p prompt) whole(n int) int {
	for _, m := range p.media {
		if m.At < n && n < m.At+m.Tokens {
			return m.At
		}
	}
	return n
}

func (p prompt) first(n int) prompt {
	media := p.media
	for len(media) > 0 && media[len(media)-1].At >= n {
		media = media[:len(media)-1]
	}
	return prompt{tokens: p.tokens[:n], media: media}
}

// resumable is the furthest that a state can be resumed from: the engine must have a token left to compute.
func (p prompt) resumable() int {
	if p.partial {
		return len(p.tokens)
	}
	return p.whole(max(len(p.tokens)-1, 0))
}

// text is how many tokens come before any media.
func (p prompt) text() int {
	if at := slices.IndexFunc(p.tokens, func(token int32) bool { return token < 0 }); at >= 0 {
		return at
	}
	return len(p.tokens)
}

// rendering is a request as the engine's template and tokenizer make it: stretches of text, with a file between each two.
type rendering struct {
	texts [][]int32 // none for a batch, or a request that the engine is about to refuse
	files []string  // each one's SHA-256; "" for one that the engine fetches itself
}

// render has the engine tokenize req, once. It needs no gate.
func (r *run) render(ctx context.Context, req *request) error {
	if req.rendering.Load() != nil {
		return nil
	}
	var rendered rendering
	var err error
	switch {
	case req.longerThanAnyContext(), req.path == "/infill":
	case req.path == pathCompletions, req.path == "/completion":
		rendered, err = r.renderCompletion(ctx, gjson.GetBytes(req.body, "prompt"))
	default:
		rendered, err = r.renderChat(ctx, req.body)
	}
	if err != nil && !refused(err) {
		return err
	}
	req.rendering.Store(&rendered)
	return nil
}

// tokenize sets req's prompt, as far as that can be told.
func (r *run) tokenize(ctx context.Context, req *request) error {
	if err := r.render(ctx, req); err != nil {
		return err
	}
	if req.tokens == nil || req.partial {
		req.prompt = r.withMedia(ctx, req.scope, *req.rendering.Load())
	}
	return nil
}

func (req *request) longerThanAnyContext() bool {
	return cache.PrefixBytes(req.cuts) > maxTokenBytes*req.run.props.context
}

// oversized reports whether the engine is all but sure to refuse req for its length.
func (req *request) oversized() bool {
	tokens := 0
	if rendered := req.rendering.Load(); rendered != nil {
		for _, text := range rendered.texts {
			tokens += len(text)
		}
	}
	return req.longerThanAnyContext() || tokens >= req.run.props.context
}

func (r *run) renderCompletion(ctx context.Context, text gjson.Result) (rendering, error) {
	if text.IsArray() && text.Get("#").Int() == 1 && text.Get("0").Type != gjson.Number {
		text = text.Get("0")
	}
	if text.Type != gjson.String && !slices.ContainsFunc(text.Array(), func(part gjson.Result) bool { return part.Type == gjson.Number }) {
		return rendering{}, nil
	}
	tokens, err := r.server.tokenize(ctx, json.RawMessage(text.Raw), true)
	if err != nil || slices.ContainsFunc(tokens, func(token int32) bool { return token < 0 }) {
		return rendering{}, err
	}
	return rendering{texts: [][]int32{tokens}}, nil
}

func (r *run) renderChat(ctx context.Context, chat []byte) (rendered rendering, err error) {
	chat, files := withoutFiles(chat)
	text, err := r.server.applyTemplate(ctx, chat)
	if err != nil {
		return rendering{}, err
	}
	texts := []string{text}
	if len(files) > 0 {
		texts = strings.Split(text, r.props.mediaMarker)
	}
	if len(texts) != len(files)+1 {
		return rendering{}, nil
	}
	for i, text := range texts {
		tokens, err := r.server.tokenize(ctx, text, i == 0)
		if err != nil {
			return rendering{}, err
		}
		rendered.texts = append(rendered.texts, tokens)
	}
	rendered.files = files
	return rendered, nil
}

// explains reports whether a slot's content can have come from p. counted is the engine's count of the prompt, or -1.
func (p prompt) explains(made prompt, counted int) bool {
	shared := cache.SharedTokens(p.tokens, made.tokens)
	return p.tokens != nil && shared == min(len(p.tokens), len(made.tokens)) && (p.partial || counted < 0 || counted == len(p.tokens))
}

// lastField reads a top-level field as the engine does, which takes the last of several with one name.
func lastField(body []byte, name string) (last gjson.Result) {
	for key, value := range gjson.ParseBytes(body).ForEach {
		if key.Str == name {
			last = value
		}
	}
	return last
}
