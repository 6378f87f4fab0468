//go:build e2e

package e2e

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"math/rand/v2"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/tidwall/gjson"
)

const (
	chatAPI      = "/v1/chat/completions"
	responsesAPI = "/v1/responses"
	messagesAPI  = "/v1/messages"
)

// call is one request, in any of the three chat APIs.
type call struct {
	kind      string
	api       string
	chat      transcript
	maxTokens int
	cancelled bool // after its first token
	fields    map[string]any
	key       string
}

func (c call) body() []byte {
	body := map[string]any{"model": "tiny", "temperature": 0, "stream": true}
	var messages []map[string]any
	for _, m := range c.chat {
		switch {
		case c.api == messagesAPI && m.Role == "system":
			body["system"] = m.Content
		case c.api == responsesAPI:
			messages = append(messages, map[string]any{"type": "message", "role": m.Role, "content": m.Content})
		default:
			messages = append(messages, map[string]any{"role": m.Role, "content": m.Content})
		}
	}
	if c.api == responsesAPI {
		body["input"], body["max_output_tokens"] = messages, c.maxTokens
	} else {
		body["messages"], body["max_tokens"] = messages, c.maxTokens
	}
	for name, value := range c.fields {
		body[name] = value
	}
	encoded, _ := json.Marshal(body) // plain data
	return encoded
}

// send returns the reply's text, and its events.
func (c call) send(t testing.TB, url string) (text string, events []gjson.Result) {
	t.Helper()
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, url+c.api, bytes.NewReader(c.body()))
	must(t, err)
	req.Close = true
	req.Header.Set("Authorization", "Bearer "+c.key)
	resp, err := http.DefaultClient.Do(req)
	must(t, err)
	defer resp.Body.Close()
	lines := bufio.NewScanner(resp.Body)
	for lines.Scan() && (text == "" || !c.cancelled) {
		if resp.StatusCode != http.StatusOK {
			t.Fatalf("%s answered %d: %s", c.api, resp.StatusCode, lines.Text())
		}
		if data, ok := strings.CutPrefix(lines.Text(), "data: {"); ok {
			event := gjson.Parse("{" + data)
			if event.Get("error").IsObject() || event.Get("response.error").IsObject() {
				t.Errorf("%s failed: %s", c.api, event)
			}
			text += event.Get("choices.0.delta.content").Str + event.Get("delta.text").Str + event.Get("delta").Str
			events = append(events, event)
		}
	}
	return text, events
}

// traffic makes up what chat users and agents send.
type traffic struct {
	random  *rand.Rand
	systems []string
	threads []call // each conversation's last request
	replies []string
	current int
}

func newTraffic(seed uint64) *traffic {
	tr := &traffic{random: rand.New(rand.NewPCG(seed, 2))}
	tr.systems = []string{tr.text(300, 500), tr.text(60, 100)}
	return tr
}

func (tr *traffic) text(least, most int) string {
	return tinyText(tr.random.Uint64(), least+tr.random.IntN(most-least+1))
}

func (tr *traffic) question() string {
	if tr.random.IntN(5) == 0 {
		return tr.text(500, 900)
	}
	return tr.text(5, 120)
}

func (tr *traffic) next() call {
	const maxTokens = 2500
	kinds := []string{
		"follow-up", "follow-up", "follow-up", "follow-up", "follow-up", "rewritten reply", "cancelled", "regenerated",
		"changed end", "changed end", "edited", "dropped", "fork", "side request", "new", "return",
	}
	kind := kinds[tr.random.IntN(len(kinds))]
	if len(tr.threads) == 0 {
		kind = "new"
	} else if kind == "return" {
		tr.current = tr.random.IntN(len(tr.threads))
	}
	if kind != "new" && len(call{chat: tr.threads[tr.current].chat}.body()) > 3*maxTokens {
		kind = "fork"
	}
	c := tr.make(kind)
	c.kind, c.cancelled, c.maxTokens = kind, kind == "cancelled", []int{4, 4, 4, 90}[tr.random.IntN(4)]
	if kind == "side request" {
		return c
	}
	if kind == "new" || kind == "fork" {
		tr.current, tr.threads, tr.replies = len(tr.threads), append(tr.threads, c), append(tr.replies, "")
	}
	tr.threads[tr.current] = c
	return c
}

func (tr *traffic) make(kind string) call {
	api := []string{chatAPI, responsesAPI, messagesAPI}[tr.random.IntN(3)]
	switch kind {
	case "new":
		return call{api: api, chat: transcript{}.with("system", tr.systems[tr.random.IntN(2)]).with("user", tr.question())}
	case "side request":
		return call{api: api, chat: userSays(tr.text(10, 200))}
	}
	c := tr.threads[tr.current]
	c.chat = slices.Clone(c.chat)
	last, someUser := len(c.chat)-1, 1+2*tr.random.IntN(len(c.chat)/2)
	switch kind {
	case "regenerated":
	case "rewritten reply":
		c.chat = c.chat.with("assistant", tr.text(2, 30)).with("user", tr.question())
	case "changed end":
		text := c.chat[last].Content
		c.chat[last].Content = text[:max(0, len(text)-3*20)] + tr.text(10, 30)
	case "edited":
		text := c.chat[someUser].Content
		at := 3 * tr.random.IntN(len(text)/3)
		c.chat[someUser].Content = text[:at] + tr.text(1, 3) + text[at:]
	case "dropped":
		if someUser < last {
			c.chat = slices.Delete(c.chat, someUser, someUser+2)
		}
	case "fork":
		c.chat = c.chat[:someUser].with("user", tr.question())
	default:
		c.chat = c.chat.with("assistant", tr.replies[tr.current]).with("user", tr.question())
	}
	return c
}

func (tr *traffic) answered(c call, reply string) {
	if c.kind != "side request" {
		tr.replies[tr.current] = reply
	}
}
