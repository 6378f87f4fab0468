package translate

import (
	"fmt"
	"strings"
	"testing"
)

// agentRequest is 64 KB: a system prompt, 20 tools, and turns of calls and results that hold code.
func agentRequest(api string) []byte {
	prose, code := strings.Repeat("Keep to the style of the code around it. ", 12)+`\n`, strings.Repeat(`\tif err != nil {\n\t\treturn \"x\", err\n\t}\n`, 25)
	schema := `{"type":"object","properties":{"path":{"type":"string","description":"Where it is."},"limit":{"type":"integer"}},"required":["path"]}`
	var tools []string
	for i := range 20 {
		tools = append(tools, fmt.Sprintf(map[string]string{
			"messages": `{"name":"tool%d","description":"%s","input_schema":%s}`, "responses": `{"type":"function","name":"tool%d","description":"%s","parameters":%s}`,
		}[api], i, prose, schema))
	}
	body := fmt.Sprintf(map[string]string{
		"messages": `{"model":"m","stream":true,"system":"%s","tools":[%s],"messages":[`, "responses": `{"model":"m","stream":true,"instructions":"%s","tools":[%s],"input":[`,
	}[api], strings.Repeat(prose, 20), strings.Join(tools, ",")) + `{"role":"user","content":"Fix it."}`
	for len(body) < 64<<10 {
		body += fmt.Sprintf(map[string]string{
			"messages": `,{"role":"assistant","content":[{"type":"tool_use","id":"a","name":"tool1","input":{"path":"main.go","limit":80}}]},` +
				`{"role":"user","content":[{"type":"tool_result","tool_use_id":"a","content":"%s"}]}`,
			"responses": `,{"type":"function_call","call_id":"a","name":"tool1","arguments":"{\"path\":\"main.go\",\"limit\":80}"},` +
				`{"type":"function_call_output","call_id":"a","output":"%s"}`,
		}[api], code)
	}
	return []byte(body + "]}")
}

func BenchmarkTranslation(b *testing.B) {
	for _, api := range []string{"messages", "responses"} {
		b.Run(api+"/64KB request", func(b *testing.B) {
			body := agentRequest(api)
			b.SetBytes(int64(len(body)))
			for b.Loop() {
				var err error
				if api == "messages" {
					_, err = Messages(body, Options{})
				} else {
					_, err = Responses(body, Options{}, Stored{})
				}
				if err != nil {
					b.Fatal(err)
				}
			}
		})
		b.Run(api+"/event", func(b *testing.B) {
			reply, line := replyTo(b, api), []byte(`data: {"id":"chatcmpl-1","object":"chat.completion.chunk","model":"m","created":1,"choices":[{"index":0,"finish_reason":null,"delta":{"role":"assistant","content":" word"}}]}`+"\n\n")
			for b.Loop() {
				reply.Lines(line)
			}
		})
	}
}
