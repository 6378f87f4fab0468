package prompt

import (
	"context"
	"encoding/json"
	"slices"

	"github.com/tidwall/gjson"
	"golang.org/x/sync/errgroup"

	"rekindle/backend/llamacpp/internal/client"
	"rekindle/cache"
)

// No route renders an /infill request, or names the model's fill-in-the-middle tokens. The engine makes this of one:
//
//	[repo "myproject\n"]   each extra file: [file NAME "\n" | a divider] TEXT   [file "filename\n"]
//	[begin]   prefix PREFIX PROMPT   suffix SUFFIX   middle
//
// A model may lack the tokens in brackets, and --spm-infill puts the suffix first. The
// first slot that holds such a prompt shows which of these forms it is, and the tokens.

// infill is the tokens of a request's texts.
type infill struct {
	project, thisFile, divider []int32 // the engine's own words
	names, texts               [][]int32
	prefix, prompt, suffix     []int32
}

// The special tokens, in a frame.
const (
	repoToken = iota
	fileToken
	beginToken
	prefixToken
	suffixToken
	middleToken
	specialTokens
)

// frame is what a model puts around an infill's texts.
type frame struct {
	HasRepo, HasFile, HasBegin, SuffixFirst bool
	Tokens                                  [specialTokens]int32
}

func (r *Reader) renderInfill(ctx context.Context, fields client.Object) (*infill, error) {
	extra := fields["input_extra"].Array()
	in := &infill{names: make([][]int32, len(extra)), texts: make([][]int32, len(extra))}
	calls, ctx := errgroup.WithContext(ctx)
	calls.SetLimit(4)
	read := func(into *[]int32, text any) {
		calls.Go(func() (err error) {
			*into, err = r.Server.TokenizePlain(ctx, text)
			return err
		})
	}
	read(&in.project, "myproject\n")
	read(&in.thisFile, "filename\n")
	read(&in.divider, "\n\n--- snippet ---\n\n")
	for i, chunk := range extra {
		file, name := client.ReadObject(chunk.Raw), "tmp"
		if file["filename"].Type == gjson.String {
			name = file["filename"].Str
		}
		read(&in.names[i], name+"\n")
		read(&in.texts[i], file["text"].Str)
	}
	for into, field := range map[*[]int32]gjson.Result{&in.prefix: fields["input_prefix"], &in.suffix: fields["input_suffix"]} {
		if field.Exists() {
			read(into, json.RawMessage(field.Raw))
		}
	}
	calls.Go(func() (err error) {
		in.prompt, err = r.Server.Tokenize(ctx, fields["prompt"].Str, false)
		return err
	})
	return in, calls.Wait()
}

// build returns the prompt, and how much of it is the extra files. The engine cuts the
// text around the cursor to one batch, and the extra files to the rest of the context.
func (f frame) build(in *infill, batch, context int) (tokens []int32, extraEnd int) {
	special := func(which int, then ...[]int32) []int32 {
		return append([]int32{f.Tokens[which]}, slices.Concat(then...)...)
	}
	if f.HasRepo {
		tokens = special(repoToken, in.project)
	}
	for i, text := range in.texts {
		head := in.divider
		if f.HasFile {
			head = special(fileToken, in.names[i])
		}
		tokens = append(append(tokens, head...), text...)
	}
	if f.HasFile {
		tokens = append(tokens, special(fileToken, in.thisFile)...)
	}
	last := func(tokens []int32, n int) []int32 { return tokens[len(tokens)-min(max(n, 0), len(tokens)):] }
	const unlimitedReply = -1 // the engine leaves room for twice its default length of a reply
	tokens = last(tokens, context-batch-2*unlimitedReply)
	extraEnd = len(tokens)

	if f.HasBegin {
		tokens = append(tokens, f.Tokens[beginToken])
	}
	first := special(prefixToken, last(in.prefix, 3*(batch/4)), in.prompt)
	second := special(suffixToken, in.suffix[:min(len(in.suffix), max(batch/4-2-len(in.prompt), 0))])
	if f.SuffixFirst {
		first, second = second, first
	}
	return slices.Concat(tokens, first, second, special(middleToken)), extraEnd
}

// findFrame returns the frame by which the engine made these tokens of a request. One without text around
// the cursor fits two orders, so the usual one is tried first. A wrong choice is mended by the next request.
func findFrame(in *infill, made []int32, batch, context int) (frame, bool) {
	for form := range 16 {
		f := frame{HasRepo: form&1 != 0, HasFile: form&2 != 0, HasBegin: form&4 != 0, SuffixFirst: form&8 != 0}
		for which := range f.Tokens {
			f.Tokens[which] = -1 - int32(which) // a placeholder
		}
		pattern, _ := f.build(in, batch, context)
		if len(pattern) != len(made) {
			continue
		}
		for i, token := range pattern {
			if token < 0 && token >= -specialTokens {
				f.Tokens[-1-token] = made[i]
			}
		}
		if built, _ := f.build(in, batch, context); slices.Equal(built, made) {
			return f, true
		}
	}
	return frame{}, false
}

func (r *Reader) frames() cache.Notes { return r.Store.History().Notes("llamacpp/infill") }

func (r *Reader) frame() (f frame, known bool) {
	err := json.Unmarshal(r.frames().Note(r.Fingerprint), &f)
	return f, err == nil
}

func (r *Reader) infillPrompt(in *infill) Prompt {
	f, known := r.frame()
	if !known {
		return Prompt{Partial: true}
	}
	tokens, _ := f.build(in, r.Batch, r.Props.Context)
	if slices.Min(tokens) < 0 { // this needs a token that no prompt has shown yet
		return Prompt{Partial: true}
	}
	return Prompt{Tokens: tokens}
}

// ExtraEnd is the end of an infill's extra files, which the next keystrokes will repeat.
func (r *Reader) ExtraEnd(rendered Rendering) int {
	f, known := r.frame()
	if !known || rendered.infill == nil {
		return 0
	}
	_, end := f.build(rendered.infill, r.Batch, r.Props.Context)
	return end
}

func (r *Reader) learnFrame(in *infill, made []int32, counted int) {
	if counted < 0 || counted > len(made) {
		return
	}
	if f, ok := findFrame(in, made[:counted], r.Batch, r.Props.Context); ok {
		note, _ := json.Marshal(f) // plain data
		r.frames().SetNote(r.Fingerprint, note)
	}
}
