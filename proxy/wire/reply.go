package wire

import (
	"bytes"
	"cmp"
	"strings"
	"time"

	"github.com/tidwall/gjson"
	"github.com/tidwall/sjson"
)

// Reply is what has been read of a response. A count that the engine has not given is -1.
type Reply struct {
	PromptTokens, CachedTokens, CompletionTokens int
	Prefill                                      time.Duration // 0 unless the engine says
	Generation                                   time.Duration // from the first token to the last; 0 unless the engine says
	Several                                      bool          // the reply has the results of several prompts or choices
	Recomputed                                   int           // of the tokens prefilled ahead, those that the engine did not count as cached
	Finished                                     bool          // the engine said that the reply is whole
	Failed                                       bool          // the stream carried an error
	Failure                                      string        // the data of the event that first said so

	begun, ended uint64 // a bit for each choice
	awaited      int    // results that are still to come, where that is known
}

func (r *Reply) noteChoice(index uint64, finished bool) {
	bit := uint64(1) << (index % 64)
	r.begun |= bit
	if finished {
		r.ended |= bit
	}
	r.Finished = r.ended == r.begun
}

// implausible bounds the numbers that are believed.
const implausible = 1 << 31

// Event is what one line of a stream was.
type Event int

// The events that matter for timing.
const (
	Other Event = iota
	Token       // content, reasoning or a tool call; a role alone is none
	Last
)

// Reader follows one response, and takes out of it what rekindle put in.
type Reader struct {
	Reply
	format      *Format
	hideUsage   bool
	prefilled   int
	prefillTook time.Duration
	dropBlank   bool
	alias       string
	expected    expectation
	counted     bool // a result has ended
}

// NewReader hides usage that the client did not ask for, and takes prefilled
// tokens, which were computed for this very request, off the cached count.
func (f *Format) NewReader(hideUsage bool, prefilled int) Reader {
	return Reader{Reply: Reply{PromptTokens: -1, CachedTokens: -1, CompletionTokens: -1}, format: f, hideUsage: hideUsage, prefilled: prefilled}
}

// AddPrefillTime has the time that the prefilled tokens took added to the engine's timings, in what the client gets.
func (r *Reader) AddPrefillTime(took time.Duration) { r.prefillTook = took }

// ShowAlias has the reply name its model as the client did.
func (r *Reader) ShowAlias(alias string) { r.alias = alias }

// Whole reads an unstreamed reply, and returns what the client is to get.
func (r *Reader) Whole(body []byte) []byte {
	r.Finished = true
	r.Several = r.expected.results > 1 || gjson.GetBytes(body, "choices.1").Exists()
	return r.readCounts(body)
}

// Line reads one line of an event stream, with its ending, and appends what the client is to get to out.
func (r *Reader) Line(out, line []byte) ([]byte, Event) {
	rest, isData := bytes.CutPrefix(line, []byte("data:"))
	dropBlank := r.dropBlank
	r.dropBlank = false
	if !isData {
		if dropBlank && len(bytes.TrimSpace(line)) == 0 {
			return out, Other
		}
		if failure, ok := bytes.CutPrefix(line, []byte("error:")); ok {
			r.Failed, r.Failure = true, string(bytes.TrimSpace(failure))
		}
		return append(out, line...), Other
	}
	data := bytes.TrimSpace(rest)
	if string(data) == "[DONE]" {
		r.Finished = true
		return append(out, line...), Last
	}
	parsed := gjson.Parse(view(data))
	event := r.format.event(parsed, &r.Reply)
	if r.Failed && r.Failure == "" {
		r.Failure = strings.Clone(cmp.Or(parsed.Get("response").Raw, parsed.Raw))
	}
	if r.alias == "" && !bytes.Contains(data, []byte(`"usage"`)) && !bytes.Contains(data, []byte(`"timings"`)) {
		return append(out, line...), event
	}
	shown := r.readCounts(data)
	if usage := parsed.Get("usage"); r.hideUsage && usage.Exists() {
		if usage.IsObject() && !parsed.Get("choices.0").Exists() && !parsed.Get("error").Exists() {
			r.dropBlank = true
			return out, event
		}
		shown = edited(sjson.DeleteBytes(shown, "usage")).or(shown)
	}
	start := len(line) - len(bytes.TrimLeft(rest, " \t"))
	if !bytes.HasPrefix(line[start:], data) { // rarer white space: leave the line alone
		return append(out, line...), event
	}
	return append(append(append(out, line[:start]...), shown...), line[start+len(data):]...), event
}

// readCounts returns data with its cached counts and its model's name corrected.
func (r *Reader) readCounts(data []byte) []byte {
	if r.format.native {
		return r.readResults(data)
	}
	return r.readUsage(data)
}

func (r *Reader) readUsage(data []byte) []byte {
	f := r.format
	if r.alias != "" {
		data = WithAlias(data, r.alias)
	}
	for _, path := range f.usagePaths {
		if usage := gjson.GetBytes(data, path); usage.IsObject() {
			data = r.lessPrefilled(data, path+".", f.cachedField, f.uncachedField)
			f.usage(gjson.GetBytes(data, path), &r.Reply)
		}
	}
	// Some servers give their times unasked, under this name, and some of those their counts.
	t := gjson.GetBytes(data, "timings")
	setMillis(&r.Prefill, t.Get("prompt_ms"))
	setMillis(&r.Generation, t.Get("predicted_ms"))
	if t.Get("cache_n").Exists() {
		data = r.lessPrefilled(data, "timings.", "cache_n", "prompt_n")
		t = gjson.GetBytes(data, "timings")
		data = r.plusPrefillTime(data, t)
		if r.CachedTokens < 0 || !gjson.GetBytes(data, "usage").Exists() {
			r.CachedTokens = int(t.Get("cache_n").Int())
			r.PromptTokens = r.CachedTokens + int(t.Get("prompt_n").Int())
			setCount(&r.CompletionTokens, t.Get("predicted_n"))
		}
	}
	return data
}

func (r *Reader) lessPrefilled(data []byte, path, cachedField, uncachedField string) []byte {
	count := gjson.GetBytes(data, path+cachedField)
	cached := count.Int()
	moved := min(cached, int64(r.prefilled))
	if count.Exists() {
		r.Recomputed = r.prefilled - int(max(moved, 0))
	}
	if moved <= 0 {
		return data
	}
	data = edited(sjson.SetBytes(data, path+cachedField, cached-moved)).or(data)
	if uncached := gjson.GetBytes(data, path+uncachedField); uncachedField != "" && uncached.Exists() {
		data = edited(sjson.SetBytes(data, path+uncachedField, uncached.Int()+moved)).or(data)
	}
	return data
}

func (r *Reader) plusPrefillTime(data []byte, timings gjson.Result) []byte {
	if r.prefillTook <= 0 {
		return data
	}
	tokens := max(timings.Get("prompt_n").Num, 1)
	ms := timings.Get("prompt_ms").Num + float64(r.prefillTook)/float64(time.Millisecond)
	for field, value := range map[string]float64{"prompt_ms": ms, "prompt_per_token_ms": ms / tokens, "prompt_per_second": 1000 * tokens / ms} {
		if timings.Get(field).Exists() {
			data = edited(sjson.SetBytes(data, "timings."+field, value)).or(data)
		}
	}
	return data
}

func setCount(count *int, value gjson.Result) {
	if value.Type == gjson.Number && value.Num >= 0 && value.Num < implausible {
		*count = int(value.Num)
	}
}

func setMillis(d *time.Duration, value gjson.Result) {
	if ms := value.Num; ms > 0 && ms < implausible {
		*d = time.Duration(ms * float64(time.Millisecond))
	}
}

// filled reports whether a value is a string or a list with something in it.
func filled(value gjson.Result) bool {
	return value.Str != "" || value.IsObject() || value.IsArray() && value.Get("0").Exists()
}
