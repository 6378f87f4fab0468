package nextturn

import (
	"encoding/json"
	"regexp"
	"slices"
	"strings"

	"github.com/tidwall/gjson"
	"github.com/tidwall/sjson"

	"rekindle/proxy/wire"
)

// This file writes a reply into its conversation, as the client will send it back.

const (
	standInText = `"."`
	standInUser = `{"role":"user","content":` + standInText + `}`
	thoughtEnd  = "</think>"
)

// mediaPart finds an image, a sound or a file, which no engine computes in small batches. Within a string its quotes would be escaped.
var mediaPart = regexp.MustCompile(`"type"\s*:\s*"(input_)?(image|audio|video|file|document)(_url|_embeds)?"`)

// reasoningHabit is what a client does with a reply's reasoning when it sends the history back.
type reasoningHabit struct {
	known, returned bool
	field           string // under which a chat client returns it; "content" if within the text
}

// answer is one assistant's turn.
type answer struct {
	bytes     int    // of all but its reasoning
	call      string // the JSON of its first tool call's id; "" if it calls none
	reasoning reasoningHabit
}

// api knows one API's conversation.
type api struct {
	history string // the request's field that lists the conversation
	// reply gives the entries that a reply adds to the history, with its reasoning.
	reply func(reply []byte, streamed bool) []gjson.Result
	// read adds an entry to an answer. It returns false if the entry is not the assistant's.
	read func(entry gjson.Result, into *answer) bool
	// sentBack is an entry as a client with this habit sends it, or "" if that leaves it out.
	sentBack   func(entry gjson.Result, habit reasoningHabit) string
	toolResult func(call string) string
	// returnsReasoning is what most clients of the API do.
	returnsReasoning bool
}

var apis = map[*wire.Format]*api{
	wire.Chat: {
		history: "messages",
		reply: func(reply []byte, streamed bool) []gjson.Result {
			return []gjson.Result{chatMessage(reply, streamed)}
		},
		read:     readChatMessage,
		sentBack: chatSentBack,
		toolResult: func(call string) string {
			return `{"role":"tool","tool_call_id":` + call + `,"content":` + standInText + `}`
		},
	},
	wire.Messages: {
		history: "messages",
		reply: func(reply []byte, streamed bool) []gjson.Result {
			return []gjson.Result{gjson.Parse(assistantWith(contentBlocks(reply, streamed)))}
		},
		read: readBlocks,
		sentBack: func(entry gjson.Result, habit reasoningHabit) string {
			return assistantWith(slices.DeleteFunc(entry.Get("content").Array(), func(block gjson.Result) bool {
				return !habit.returned && block.Get("type").Str == "thinking"
			}))
		},
		toolResult: func(call string) string {
			return `{"role":"user","content":[{"type":"tool_result","tool_use_id":` + call + `,"content":` + standInText + `}]}`
		},
		returnsReasoning: true,
	},
	wire.Responses: {
		history: "input",
		reply:   outputItems,
		read:    readItem,
		sentBack: func(item gjson.Result, habit reasoningHabit) string {
			if !habit.returned && item.Get("type").Str == "reasoning" {
				return ""
			}
			return item.Raw
		},
		toolResult: func(call string) string {
			return `{"type":"function_call_output","call_id":` + call + `,"output":` + standInText + `}`
		},
		returnsReasoning: true,
	},
}

func (a *answer) noteCall(id gjson.Result) {
	if a.call == "" {
		quoted, _ := json.Marshal(id.String()) // a string
		a.call = string(quoted)
	}
}

func readChatMessage(message gjson.Result, a *answer) bool {
	if message.Get("role").Str != "assistant" {
		return false
	}
	text, calls := message.Get("content").String(), message.Get("tool_calls")
	if _, after, inline := strings.Cut(text, thoughtEnd); inline {
		text, a.reasoning = after, reasoningHabit{returned: true, field: "content"}
	}
	for _, field := range []string{"reasoning", "reasoning_content"} {
		if message.Get(field).Str != "" {
			a.reasoning = reasoningHabit{returned: true, field: field}
		}
	}
	if first := calls.Get("0"); first.Exists() {
		a.noteCall(first.Get("id"))
	}
	a.bytes += len(text) + len(calls.Raw)
	return true
}

func chatSentBack(message gjson.Result, habit reasoningHabit) string {
	var own answer
	readChatMessage(message, &own)
	text, field := message.Get("content").Str, own.reasoning.field
	sent := map[string]any{"role": "assistant"}
	switch {
	case field == "content" && !habit.returned:
		_, text, _ = strings.Cut(text, thoughtEnd)
		text = strings.TrimSpace(text)
	case field == "" || field == "content" || !habit.returned:
	case habit.field == "content":
		text = "<think>" + message.Get(field).Str + thoughtEnd + text
	case habit.field != "":
		sent[habit.field] = message.Get(field).Str
	default:
		sent[field] = message.Get(field).Str
	}
	sent["content"] = text
	if own.call != "" {
		sent["tool_calls"] = json.RawMessage(message.Get("tool_calls").Raw)
	}
	entry, _ := json.Marshal(sent) // a reply that is no JSON leaves nothing to send back
	return string(entry)
}

func assistantWith(blocks []gjson.Result) string {
	return `{"role":"assistant","content":` + array(raws(blocks)) + `}`
}

func raws(values []gjson.Result) (all []string) {
	for _, value := range values {
		all = append(all, value.Raw)
	}
	return all
}

func readBlocks(message gjson.Result, a *answer) bool {
	if message.Get("role").Str != "assistant" {
		return false
	}
	for _, block := range message.Get("content").Array() {
		switch block.Get("type").Str {
		case "thinking":
			a.reasoning.returned = true
		case "tool_use":
			a.noteCall(block.Get("id"))
			a.bytes += len(block.Get("input").Raw)
		default:
			a.bytes += len(block.Get("text").Str)
		}
	}
	return true
}

func readItem(item gjson.Result, a *answer) bool {
	switch kind := item.Get("type").Str; {
	case kind == "reasoning":
		a.reasoning.returned = true
	case strings.HasSuffix(kind, "_call"):
		a.noteCall(item.Get("call_id"))
		a.bytes += len(item.Get("arguments").Str) + len(item.Get("input").Str)
	case item.Get("role").Str == "assistant":
		for _, part := range item.Get("content").Array() {
			a.bytes += len(part.Get("text").Str)
		}
	default:
		return false
	}
	return true
}

// conversation is a request and its reply.
type conversation struct {
	api     *api
	body    []byte
	history []gjson.Result
	earlier []answer // those in the history
	reply   []gjson.Result
	answer  answer
}

// readConversation returns nil if the next turn cannot be told from this one.
func readConversation(format *wire.Format, body, reply []byte, streamed bool) *conversation {
	c := &conversation{api: apis[format], body: body}
	// With several choices the client picks one. An engine would add the stand-in to a conversation that it keeps.
	if c.api == nil || gjson.GetBytes(body, "n").Int() > 1 || gjson.GetBytes(body, "conversation").Type != gjson.Null {
		return nil
	}
	if mediaPart.Match(body) {
		return nil
	}
	c.history, c.reply = c.api.entries(body), c.api.reply(reply, streamed)
	var latest answer
	answering := false
	for _, entry := range c.history {
		if c.api.read(entry, &latest) {
			answering = true
		} else if answering {
			c.earlier, latest, answering = append(c.earlier, latest), answer{}, false
		}
	}
	for _, entry := range c.reply {
		c.api.read(entry, &c.answer)
	}
	if answering || len(c.history) == 0 || c.answer.bytes == 0 { // the reply goes on with the client's own text, or is empty
		return nil
	}
	return c
}

func (a *api) entries(body []byte) []gjson.Result {
	history := gjson.GetBytes(body, a.history)
	if history.Type == gjson.String {
		return []gjson.Result{gjson.Parse(`{"role":"user","content":` + history.Raw + `}`)}
	}
	return history.Array()
}

// shownHabit is what the history shows of the client. Many return reasoning only with tool
// calls, and a model does not think before every reply, so it goes by the latest few that are like this one.
func (c *conversation) shownHabit() (habit reasoningHabit) {
	const latest = 3
	seen := 0
	for _, a := range slices.Backward(c.earlier) {
		if (a.call == "") != (c.answer.call == "") {
			continue
		}
		habit, seen = a.reasoning, seen+1
		habit.known = true
		if habit.returned || seen == latest {
			break
		}
	}
	return habit
}

// usualHabit is the guess for a client that has shown none. Plain chat clients keep only a reply's text.
func (c *conversation) usualHabit() reasoningHabit {
	return reasoningHabit{returned: c.api.returnsReasoning || c.answer.call != "" || c.answer.reasoning.field == "content"}
}

// dropsEarlierReasoning reports whether a run of tool calls ends here with reasoning in it. Templates
// keep that only until the next user's message, so the prompt then changes well before this reply.
func (c *conversation) dropsEarlierReasoning() bool {
	if len(c.earlier) == 0 || c.answer.call != "" {
		return false
	}
	last := c.earlier[len(c.earlier)-1]
	return last.call != "" && last.reasoning.returned
}

// next is the next turn's request, with a stand-in for its new message.
func (c *conversation) next(habit reasoningHabit) []byte {
	entries := raws(c.history)
	for _, entry := range c.reply {
		if sent := c.api.sentBack(entry, habit); sent != "" {
			entries = append(entries, sent)
		}
	}
	standIn := standInUser
	if c.answer.call != "" {
		standIn = c.api.toolResult(c.answer.call)
	}
	return c.api.withEntries(c.body, append(entries, standIn))
}

func (a *api) withEntries(body []byte, entries []string) []byte {
	edited, _ := sjson.SetRawBytes(body, a.history, []byte(array(entries))) // the path is valid
	return edited
}

// Answerable adds a stand-in for the user's message to a request that does not end in one, or in a tool's result.
// Templates refuse a chat without a user, and would go on with an assistant's last message.
func Answerable(format *wire.Format, body []byte) []byte {
	a := apis[format]
	if a == nil {
		return body
	}
	entries := a.entries(body)
	if len(entries) > 0 {
		last := entries[len(entries)-1]
		if role := last.Get("role").Str; role != "system" && role != "developer" && !a.read(last, &answer{}) {
			return body
		}
	}
	return a.withEntries(body, append(raws(entries), standInUser))
}
