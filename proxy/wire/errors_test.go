package wire

import (
	"strings"
	"testing"

	"github.com/tidwall/gjson"
)

func TestAnEnginesLateErrorKeepsItsFields(t *testing.T) {
	const (
		llamaCpp = `{"error": {"code":400,"message":"too long",` + "\n" + `"type":"exceed_context_size_error","n_ctx":4}}`
		openAI   = `{"error":{"code":"context_length_exceeded","message":"too long","type":"invalid_request_error"}}`
		oldVLLM  = `{"object":"error","message":"too long","type":"BadRequestError","code":400}`
	)
	for _, c := range []struct {
		format     *Format
		status     int
		body, path string
		want       string // of each event
	}{
		{Chat, 400, llamaCpp, "error.[code,type,n_ctx]", `[400,"exceed_context_size_error",4]`},
		{Chat, 400, oldVLLM, "error.[code,type,message]", `[400,"BadRequestError","too long"]`},
		{Chat, 404, `{"error":"no such model"}`, "error.[code,message]", `["engine_error","no such model"]`},
		{Chat, 422, `{"detail":[{"msg":"field required"}]}`, "error.[message]", `["field required"]`},
		{Chat, 502, `<html>`, "error.[type,code]", `["server_error","engine_error"]`},
		{Messages, 400, llamaCpp, "[type,error.type]", `["error","exceed_context_size_error"]`},
		{Responses, 400, openAI, "[type,code,response.error.code]", `["error","context_length_exceeded"] ["response.failed","context_length_exceeded"]`},
		{Responses, 400, llamaCpp, "[error.n_ctx,response.error.code]", `[4] ["context_length_exceeded"]`},
		{Responses, 400, oldVLLM, "[response.error.code]", `[] ["invalid_prompt"]`},
		{Responses, 500, `{"error":{"code":500}}`, "[response.error.code]", `[] ["server_error"]`},
	} {
		var got []string
		for line := range strings.Lines(string(c.format.EngineErrorEvent(c.status, []byte(c.body)))) {
			if data, ok := strings.CutPrefix(line, "data: "); ok {
				got = append(got, gjson.Get(data, c.path).Raw)
			}
		}
		if strings.Join(got, " ") != c.want {
			t.Errorf("%s, %s: got %s, want %s", c.format.Path, c.body, got, c.want)
		}
	}
}
