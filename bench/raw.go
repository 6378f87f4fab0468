package bench

import (
	"context"
	"net/http"
	"strings"

	openai "github.com/sashabaranov/go-openai"
	"github.com/tidwall/sjson"
)

// Send streams a recorded chat or text completion. Its body goes as it is, but
// for asking for a stream with usage: go-openai's types would drop fields.
func (c *Client) Send(ctx context.Context, path string, body []byte) (Reply, error) {
	body, err := sjson.SetBytes(body, "stream", true)
	if err == nil {
		body, err = sjson.SetRawBytes(body, "stream_options", []byte(`{"include_usage":true}`))
	}
	if err != nil {
		return Reply{}, err
	}
	config := openai.DefaultConfig("") // c.server adds the key
	config.BaseURL, config.EmptyMessagesLimit = c.server.Base()+"/v1", maxKeepAlives
	config.HTTPClient = doer(func(req *http.Request) (*http.Response, error) { return c.post(req, body) })
	api := openai.NewClientWithConfig(config)
	return timeStream(func() (stream, error) {
		if strings.HasSuffix(path, "/chat/completions") {
			return api.CreateChatCompletionStream(ctx, openai.ChatCompletionRequest{})
		}
		return api.CreateCompletionStream(ctx, openai.CompletionRequest{Prompt: ""})
	})
}
