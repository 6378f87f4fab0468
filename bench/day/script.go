package day

import (
	"encoding/json"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"path/filepath"
	"strings"
	"sync"

	"github.com/tidwall/gjson"

	"rekindle/bench"
)

type object = map[string]any

// script is the chat server that the agents are recorded against. It has no model: a reply is a mark, and the calls that a task has next.
type script struct {
	seed uint64

	mu       sync.Mutex
	tasks    []*task
	replies  int
	requests []Request // of the turn under way
	compacts bool      // that turn is a compaction
}

// task is what an agent or a subagent has been asked.
type task struct {
	who, project string
	prompt       string
	files        []int   // one for each call
	subtasks     []*task // started together, after the calls
	done         int     // how many replies it has had
}

// newTask draws from the task's own number, so the order in which subagents ask changes nothing. The caller holds mu.
func (s *script) newTask(e errand, project string) *task {
	n := len(s.tasks)
	random := rand.New(rand.NewPCG(s.seed, uint64(n)))
	t := &task{who: e.who, project: project, prompt: taskTag(n) + bench.Text(random.Uint64(), 15+random.IntN(40))}
	t.files = random.Perm(projectFiles)[:e.calls]
	s.tasks = append(s.tasks, t)
	for range e.subagents {
		t.subtasks = append(t.subtasks, s.newTask(errand{who: e.who, calls: 1 + random.IntN(2)}, project))
	}
	return t
}

// add records a request, and returns its reply's mark. The caller holds mu.
func (s *script) add(chat object, replyTokens int) string {
	chat["max_tokens"] = replyTokens
	text, _ := json.Marshal(chat) // its parts are valid
	s.replies++
	s.requests = append(s.requests, Request{mark(s.replies), text})
	return mark(s.replies)
}

// taskOf finds the task that a user's message gave last, or nil. The caller holds mu.
func (s *script) taskOf(chat gjson.Result) *task {
	var found *task
	for _, content := range chat.Get(`messages.#(role=="user")#.content`).Array() {
		for _, tag := range taskTags.FindAllStringSubmatch(content.Raw, -1) {
			if n := int(gjson.Parse(tag[1]).Int()); n < len(s.tasks) {
				found = s.tasks[n]
			}
		}
	}
	return found
}

func (s *script) reply(chat gjson.Result) (text string, calls []object) {
	s.mu.Lock()
	defer s.mu.Unlock()
	// The agents' other fields are left out, since not every contender takes them.
	kept := object{"messages": json.RawMessage(chat.Get("messages").Raw)}
	if tools := chat.Get("tools"); tools.IsArray() {
		kept["tools"] = json.RawMessage(tools.Raw)
	}
	record := func(tokens int) string { return s.add(kept, tokens) }
	t := s.taskOf(chat)
	switch {
	case s.compacts:
		return "<summary>" + record(summary) + "</summary>", nil
	case t == nil || chat.Get("tools.#").Int() == 0:
		return record(title), nil
	}
	step := t.done
	t.done++
	switch {
	case step < len(t.files):
		return record(beforeCall), []object{t.read(t.files[step])}
	case step == len(t.files) && len(t.subtasks) > 0:
		text = record(beforeCall)
		for _, subtask := range t.subtasks {
			calls = append(calls, t.delegate(subtask.prompt+" "+text)) // the mark makes the subagent wait for this reply
		}
		return text, calls
	}
	return record(answer), nil
}

func call(name string, arguments object) object {
	text, _ := json.Marshal(arguments) // they are strings and booleans
	return object{"name": name, "arguments": string(text)}
}

func (t *task) read(file int) object {
	path := filepath.Join(t.project, sourceFile(file))
	switch t.who {
	case claude:
		return call("Read", object{"file_path": path})
	case opencode:
		return call("read", object{"filePath": path})
	}
	return call("exec_command", object{"cmd": "cat " + sourceFile(file)})
}

func (t *task) delegate(prompt string) object {
	if t.who == claude {
		return call("Agent", object{"description": "Look into the code", "prompt": prompt, "subagent_type": "Explore", "run_in_background": false})
	}
	return call("task", object{"description": "Look into the code", "prompt": prompt, "subagent_type": "explore"})
}

func (s *script) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	body, _ := io.ReadAll(r.Body) // a part of a chat has no messages, and gets a 404
	chat := gjson.ParseBytes(body)
	tokens := len(body) / 4
	switch {
	case r.Method == http.MethodGet && (r.URL.Path == "/v1/models" || r.URL.Path == "/health"):
		fmt.Fprintf(w, `{"data":[{"id":%q,"max_model_len":%d}]}`, modelName, Context)
		return
	case strings.HasSuffix(r.URL.Path, "/input_tokens"):
		fmt.Fprintf(w, `{"input_tokens":%d}`, tokens)
		return
	case r.URL.Path != chatPath || !chat.Get("messages").IsArray():
		http.NotFound(w, r)
		return
	}
	text, functions := s.reply(chat)
	message, finish := object{"role": "assistant", "content": text}, "stop"
	var calls []object
	for i, function := range functions {
		calls = append(calls, object{"index": i, "id": fmt.Sprintf("call_%s_%d", strings.Trim(text, "@"), i), "type": "function", "function": function})
		message["tool_calls"], finish = calls, "tool_calls"
	}
	choice := object{"index": 0, "finish_reason": finish}
	reply := object{"choices": []object{choice}, "usage": object{"prompt_tokens": tokens, "completion_tokens": 1, "total_tokens": tokens + 1}}
	field, kind, layout := "message", "application/json", "%s"
	if chat.Get("stream").Bool() {
		field, kind, layout = "delta", "text/event-stream", "data: %s\n\ndata: [DONE]\n\n"
	}
	choice[field] = message
	encoded, _ := json.Marshal(reply) // it has only strings and numbers
	w.Header().Set("Content-Type", kind)
	fmt.Fprintf(w, layout, encoded)
}
