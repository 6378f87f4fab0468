package llamacpp

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strings"

	"github.com/tidwall/gjson"
	"github.com/tidwall/sjson"

	"rekindle/backend"
)

// server is llama-server's HTTP interface, for one model.
type server struct {
	client *backend.Client
	model  string // set in router mode only
}

type fields map[string]any

// refused reports whether a running engine said no, as opposed to being down or still loading.
func refused(err error) bool {
	status, ok := errors.AsType[*backend.StatusError](err)
	return ok && status.Status != http.StatusServiceUnavailable
}

// routed names the model for a router, which is told not to load it for rekindle's own calls.
func (s server) routed(path string, query url.Values) string {
	if s.model != "" {
		query.Set("model", s.model)
		query.Set("autoload", "false")
	}
	if len(query) == 0 {
		return path
	}
	return path + "?" + query.Encode()
}

func (s server) get(ctx context.Context, path string) (gjson.Result, error) {
	reply, err := s.client.Get(ctx, s.routed(path, url.Values{}))
	return gjson.ParseBytes(reply), err
}

// named adds the model's name to a body, for a router.
func (s server) named(body fields) fields {
	if s.model != "" {
		body["model"] = s.model
	}
	return body
}

func (s server) post(ctx context.Context, path string, query url.Values, body fields) (gjson.Result, error) {
	reply, err := s.client.Post(ctx, s.routed(path, query), s.named(body))
	return gjson.ParseBytes(reply), err
}

func (s server) postRaw(ctx context.Context, path string, body []byte) (gjson.Result, error) {
	reply, err := s.client.Post(ctx, s.routed(path, url.Values{}), body)
	return gjson.ParseBytes(reply), err
}

type props struct {
	// boot differs between starts: recent builds draw their media marker at random.
	boot             string
	marked           bool
	router, hasSlots bool
	modelPath, alias string
	slots, context   int
	maxLoaded        int // of a router's models
	takesMedia       bool
	mediaMarker      string // stands for a file in a rendered prompt
	template         string // a digest of the chat template
	printsDate       bool
}

func (s server) props(ctx context.Context, load bool) (props, error) {
	path := s.routed("/props", url.Values{})
	if load {
		path = "/props?model=" + url.QueryEscape(s.model)
	}
	reply, err := s.client.Get(ctx, path)
	f := gjson.GetManyBytes(reply, "media_marker", "role", "endpoint_slots", "model_path", "model_alias", "total_slots", "default_generation_settings.n_ctx", "max_instances", "modalities.@values.#(==true)", "chat_template")
	return props{
		boot: f[0].Raw + f[3].Raw + f[5].Raw + f[6].Raw, marked: f[0].Exists(),
		router: f[1].Str == "router", hasSlots: f[2].Type != gjson.False,
		modelPath: f[3].Str, alias: f[4].Str, slots: int(f[5].Int()), context: int(f[6].Int()),
		maxLoaded: int(f[7].Int()), takesMedia: f[8].Exists(), mediaMarker: cmp.Or(f[0].Str, "<__media__>"),
		template: digest(f[9].Str), printsDate: strings.Contains(f[9].Str, "strftime_now") || strings.Contains(f[9].Str, "date_string"),
	}, err
}

// noTask is the task of a slot that has had none since the model was loaded.
const noTask = -1

type slotState struct {
	task int
	busy bool
	// Only newer builds tell these.
	empty  bool
	tokens int
}

func (s server) slots(ctx context.Context) (states []slotState, err error) {
	reply, err := s.get(ctx, "/slots")
	for _, slot := range reply.Array() {
		state := slotState{task: noTask, busy: slot.Get("is_processing").Bool()}
		if task := slot.Get("id_task"); task.Exists() {
			tokens := slot.Get("n_prompt_tokens")
			state.task, state.empty, state.tokens = int(task.Int()), tokens.Raw == "0", int(tokens.Int())
		}
		states = append(states, state)
	}
	return states, err
}

func (s server) slotAction(ctx context.Context, slot int, action, file string) (gjson.Result, error) {
	return s.post(ctx, fmt.Sprintf("/slots/%d", slot), url.Values{"action": {action}}, fields{"filename": file})
}

// anySlot leaves the choice of a slot to the engine.
const anySlot = -1

// prefill leaves exactly these tokens in a slot, and predicts the next.
func (s server) prefill(ctx context.Context, slot int, tokens []int32, reuse bool) (gjson.Result, error) {
	return s.post(ctx, "/completion", url.Values{}, fields{
		"prompt": tokens, "id_slot": slot, "cache_prompt": reuse, "n_predict": 1, "temperature": 0, "n_probs": 16,
	})
}

// tokenize gives the first text of a prompt its opening token.
func (s server) tokenize(ctx context.Context, text any, first bool) ([]int32, error) {
	reply, err := s.post(ctx, "/tokenize", url.Values{}, fields{"content": text, "add_special": first})
	return tokensOf(reply.Get("tokens")), err
}

func tokensOf(array gjson.Result) (tokens []int32) {
	for _, token := range array.ForEach {
		tokens = append(tokens, int32(token.Int()))
	}
	return tokens
}

// applyTemplate gives the text that the engine would make of a chat request.
func (s server) applyTemplate(ctx context.Context, chat []byte) (_ string, err error) {
	if s.model != "" {
		if chat, err = sjson.SetBytes(chat, "model", s.model); err != nil {
			return "", err
		}
	}
	reply, err := s.postRaw(ctx, "/apply-template", chat)
	return reply.Get("prompt").Str, err
}
