//go:build e2e

package overhead

import (
	"bufio"
	"bytes"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"strconv"
	"strings"
	"time"

	"rekindle/bench"
)

const (
	nonceMark = "request 0000000000000000"
	// LiteLLM does not start without a key of its own.
	benchKey = "sk-overhead-benchmark"
)

// prompt is a conversation of about that many bytes, with a newline, a quote or another escape in every 30 or so.
func prompt(size int) (messages []map[string]string) {
	random := rand.New(rand.NewPCG(1, 2))
	for left := size; left > 0; {
		var text strings.Builder
		if messages == nil {
			text.WriteString(nonceMark)
		}
		for text.Len() < min(left, 4<<10) {
			shapes := []string{"%s\n", "%s\n", "%s\n\n", "\tprint(\"%s\")\n", "if a < b {%s }\n", "She said \"%s\" – café.\n"}
			fmt.Fprintf(&text, shapes[random.IntN(len(shapes))], bench.Text(random.Uint64(), 4+random.IntN(12)))
		}
		messages = append(messages, map[string]string{"role": []string{"user", "assistant"}[len(messages)%2], "content": text.String()})
		left -= text.Len()
	}
	return messages
}

// request is a whole HTTP request, built once so that the client costs little.
type request []byte

func newRequest(query, model string, messages []map[string]string) request {
	body, _ := json.Marshal(fields{"model": model, "messages": messages, "stream": true, "max_tokens": stubTokens}) // plain data
	return fmt.Appendf(nil, "POST /v1/chat/completions%s HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer %s\r\n"+
		"Content-Type: application/json\r\nAccept: application/json\r\nUser-Agent: overhead\r\nContent-Length: %d\r\n\r\n%s", query, benchKey, len(body), body)
}

// vary makes it a prompt that shares no prefix with any before.
func (r request) vary() {
	nonce := r[bytes.Index(r, []byte("request "))+len("request "):]
	hex.Encode(nonce, strconv.AppendUint(nil, 1<<35|rand.Uint64N(1<<35), 32))
}

// client is one connection.
type client struct {
	net.Conn
	socket, lines *bufio.Reader
}

func dial(address string) (*client, error) {
	conn, err := net.Dial("tcp", address)
	return &client{conn, bufio.NewReader(conn), bufio.NewReader(nil)}, err
}

// stream returns the time to the first token, and gives each token's line to token.
func (c *client) stream(r request, token func(line []byte)) (ttft time.Duration, err error) {
	start := time.Now()
	_ = c.SetDeadline(start.Add(2 * time.Minute)) // the write fails too
	if _, err := c.Write(r); err != nil {
		return 0, err
	}
	resp, err := http.ReadResponse(c.socket, nil)
	if err != nil {
		return 0, err
	}
	if resp.StatusCode != http.StatusOK {
		body, _ := io.ReadAll(resp.Body) // as much as there is
		return 0, fmt.Errorf("%s: %s", resp.Status, body)
	}
	c.lines.Reset(resp.Body)
	for done := false; ; {
		line, err := c.lines.ReadSlice('\n')
		switch {
		case errors.Is(err, io.EOF) && done && ttft > 0:
			return ttft, nil
		case err != nil:
			return 0, fmt.Errorf("the stream is not whole: %w", err)
		case bytes.Contains(line, []byte(`"content":"`)):
			if ttft == 0 {
				ttft = time.Since(start)
			}
			token(line)
		}
		done = done || bytes.HasPrefix(line, []byte("data: [DONE]"))
	}
}

func ignoreToken([]byte) {}
