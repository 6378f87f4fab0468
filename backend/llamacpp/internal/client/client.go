// Package client makes rekindle's own calls to llama-server. It keeps no state.
package client

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/tidwall/gjson"
	"github.com/tidwall/sjson"

	"rekindle/backend"
	"rekindle/backend/llamacpp/internal/digest"
)

// Server is llama-server's HTTP interface, for one model.
type Server struct {
	HTTP  *backend.Client
	Model string // set in router mode only
}

// Fields is a request's body.
type Fields map[string]any

// Refused reports whether a running engine said no, as opposed to being down or still loading.
func Refused(err error) bool {
	status, ok := errors.AsType[*backend.StatusError](err)
	return ok && status.Status != http.StatusServiceUnavailable
}

// Detached returns a context for a call that changes a slot. Abandoning such a call would leave
// its outcome unknown. The call waits for the engine's current batch, which can take minutes on a CPU.
func Detached(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.WithoutCancel(ctx), 5*time.Minute)
}

// routed names the model for a router, which is told not to load it for rekindle's own calls.
func (s Server) routed(path string, query url.Values) string {
	if s.Model != "" {
		query.Set("model", s.Model)
		query.Set("autoload", "false")
	}
	if len(query) == 0 {
		return path
	}
	return path + "?" + query.Encode()
}

func (s Server) get(ctx context.Context, path string) (gjson.Result, error) {
	reply, err := s.HTTP.Get(ctx, s.routed(path, url.Values{}))
	return gjson.ParseBytes(reply), err
}

func (s Server) post(ctx context.Context, path string, query url.Values, body []byte) (_ gjson.Result, err error) {
	if s.Model != "" {
		if body, err = sjson.SetBytes(body, "model", s.Model); err != nil {
			return gjson.Result{}, err
		}
	}
	reply, err := s.HTTP.Post(ctx, s.routed(path, query), body)
	return gjson.ParseBytes(reply), err
}

// Encode gives the fields as JSON.
func (f Fields) Encode() []byte {
	encoded, _ := json.Marshal(f) // plain data
	return encoded
}

// Props is what /props tells.
type Props struct {
	// Boot differs between starts if HasBootID is set: recent builds draw their media marker at random.
	Boot             string
	HasBootID        bool
	Router, HasSlots bool
	ModelPath, Alias string
	Slots, Context   int
	MaxLoaded        int // of a router's models
	TakesMedia       bool
	MediaMarker      string // stands for a file in a rendered prompt
	Template         string // a digest of the chat template
	PrintsDate       bool
}

// Props loads no model.
func (s Server) Props(ctx context.Context) (Props, error) {
	return s.props(ctx, s.routed("/props", url.Values{}))
}

// Load has a router load the model, and waits for that.
func (s Server) Load(ctx context.Context) (Props, error) {
	return s.props(ctx, "/props?model="+url.QueryEscape(s.Model))
}

func (s Server) props(ctx context.Context, path string) (Props, error) {
	reply, err := s.HTTP.Get(ctx, path)
	f := gjson.GetManyBytes(reply, "media_marker", "role", "endpoint_slots", "model_path", "model_alias", "total_slots", "default_generation_settings.n_ctx", "max_instances", "modalities.@values.#(==true)", "chat_template")
	return Props{
		Boot: f[0].Raw + f[3].Raw + f[5].Raw + f[6].Raw, HasBootID: f[0].Exists(),
		Router: f[1].Str == "router", HasSlots: f[2].Type != gjson.False,
		ModelPath: f[3].Str, Alias: f[4].Str, Slots: int(f[5].Int()), Context: int(f[6].Int()),
		MaxLoaded: int(f[7].Int()), TakesMedia: f[8].Exists(), MediaMarker: cmp.Or(f[0].Str, "<__media__>"),
		Template: digest.Of(f[9].Str), PrintsDate: strings.Contains(f[9].Str, "strftime_now") || strings.Contains(f[9].Str, "date_string"),
	}, err
}

// LoRAAdapters returns the adapters with their scales, which can change while the engine runs. It is "" if there are none.
func (s Server) LoRAAdapters(ctx context.Context) (string, error) {
	reply, err := s.get(ctx, "/lora-adapters")
	if Refused(err) || (err == nil && len(reply.Array()) == 0) {
		return "", nil
	}
	return reply.Raw, err
}

// NoTask is the task of a slot that has had none since the model was loaded.
const NoTask = -1

// SlotState is one entry of /slots.
type SlotState struct {
	Task int // the latest
	Busy bool
	// Tokens is how many the slot holds. It is -1 in older builds, and until the slot has had a task.
	Tokens  int
	Decoded int // tokens of the reply so far
}

// Slots lists them all.
func (s Server) Slots(ctx context.Context) (states []SlotState, err error) {
	reply, err := s.get(ctx, "/slots")
	for _, slot := range reply.Array() {
		state := SlotState{Task: NoTask, Busy: slot.Get("is_processing").Bool(), Tokens: -1, Decoded: int(slot.Get("next_token.0.n_decoded").Int())}
		if task := slot.Get("id_task"); task.Exists() {
			state.Task = int(task.Int())
		}
		if tokens := slot.Get("n_prompt_tokens"); tokens.Exists() {
			state.Tokens = int(tokens.Int())
		}
		states = append(states, state)
	}
	return states, err
}

func (s Server) slotAction(ctx context.Context, slot int, action, file string) (gjson.Result, error) {
	return s.post(ctx, fmt.Sprintf("/slots/%d", slot), url.Values{"action": {action}}, Fields{"filename": file}.Encode())
}

// Save writes a slot to a name in the slot folder. The engine puts that off while the slot is busy.
func (s Server) Save(ctx context.Context, slot int, file string) (bytes int64, took time.Duration, err error) {
	reply, err := s.slotAction(ctx, slot, "save", file)
	return reply.Get("n_written").Int(), Millis(reply.Get("timings.save_ms")), err
}

// Restore fills a slot from a file of so many tokens. After a refusal the slot is empty.
func (s Server) Restore(ctx context.Context, slot int, file string, tokens int) error {
	reply, err := s.slotAction(ctx, slot, "restore", file)
	if got := int(reply.Get("n_restored").Int()); err == nil && got != tokens {
		return fmt.Errorf("the engine restored %d of %d tokens", got, tokens)
	}
	return err
}

// Erase empties a slot, and returns how many tokens it held.
func (s Server) Erase(ctx context.Context, slot int) (int, error) {
	reply, err := s.slotAction(ctx, slot, "erase", "")
	return int(reply.Get("n_erased").Int()), err
}

// Complete runs a task of rekindle's own.
func (s Server) Complete(ctx context.Context, body []byte) (gjson.Result, error) {
	return s.post(ctx, "/completion", url.Values{}, body)
}

// AnySlot leaves the choice of a slot to the engine.
const AnySlot = -1

// Predict leaves exactly these tokens in a slot, and gives the likeliest next ones. It is for rekindle's own fixed texts.
func (s Server) Predict(ctx context.Context, slot int, tokens []int32, reuse bool) (gjson.Result, error) {
	return s.Complete(ctx, Fields{"prompt": tokens, "id_slot": slot, "cache_prompt": reuse, "n_predict": 1, "temperature": 0, "n_probs": 16}.Encode())
}

// Tokenize reads a prompt, in which special tokens may be spelled out. The first text of a prompt gets its opening token.
func (s Server) Tokenize(ctx context.Context, text any, first bool) ([]int32, error) {
	return s.tokenize(ctx, Fields{"content": text, "add_special": first})
}

// TokenizePlain reads text in which nothing is special, such as source code.
func (s Server) TokenizePlain(ctx context.Context, text any) ([]int32, error) {
	return s.tokenize(ctx, Fields{"content": text, "parse_special": false})
}

// Piece is a token with its text, which is empty if the token has only a part of a character.
type Piece struct {
	ID   int32
	Text string
}

// Pieces is Tokenize with each token's text.
func (s Server) Pieces(ctx context.Context, text string) (pieces []Piece, err error) {
	reply, err := s.post(ctx, "/tokenize", url.Values{}, Fields{"content": text, "with_pieces": true}.Encode())
	for _, token := range reply.Get("tokens").ForEach {
		pieces = append(pieces, Piece{int32(token.Get("id").Int()), token.Get("piece").Str})
	}
	return pieces, err
}

func (s Server) tokenize(ctx context.Context, body Fields) (tokens []int32, err error) {
	reply, err := s.post(ctx, "/tokenize", url.Values{}, body.Encode())
	for _, token := range reply.Get("tokens").ForEach {
		tokens = append(tokens, int32(token.Int()))
	}
	return tokens, err
}

// ApplyTemplate gives the text that the engine would make of a chat request.
func (s Server) ApplyTemplate(ctx context.Context, chat []byte) (string, error) {
	reply, err := s.post(ctx, "/apply-template", url.Values{}, chat)
	return reply.Get("prompt").Str, err
}

// Object is a request's top-level fields, as the engine reads them: names are unescaped, and the last of several counts.
type Object map[string]gjson.Result

// ReadObject is empty for anything but a JSON object.
func ReadObject(body string) Object {
	fields := Object{}
	if parsed := gjson.Parse(body); parsed.IsObject() {
		for key, value := range parsed.ForEach {
			fields[key.Str] = value
		}
	}
	return fields
}

// Millis reads one of the engine's timings.
func Millis(ms gjson.Result) time.Duration {
	return time.Duration(ms.Float() * float64(time.Millisecond))
}
