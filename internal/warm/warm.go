// Package warm is what `rekindle cache warm` and the proxy say to each other, and how a file becomes a prompt.
package warm

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"unicode/utf8"

	"github.com/dustin/go-humanize"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// Order is the body of POST /admin/cache/warm.
type Order struct {
	Prompts []json.RawMessage `json:"prompts"` // bodies of inference requests
	Pin     string            `json:"pin,omitempty"`
	Model   string            `json:"model,omitempty"` // in place of each request's own
	Tenant  string            `json:"tenant,omitempty"`
	// Incomplete means that some files could not be read, so that an earlier pin must not be replaced.
	Incomplete bool `json:"incomplete,omitempty"`
}

// Result is its answer.
type Result struct {
	Prompts  []Prompt `json:"prompts"` // in the order's order
	Pinned   bool     `json:"pinned"`
	PinError string   `json:"pin_error,omitempty"`
}

// Prompt is stored unless it has an Error.
type Prompt struct {
	File   string `json:"file,omitempty"`
	Tokens int    `json:"tokens"`
	Error  string `json:"error,omitempty"`
}

var objectStart = regexp.MustCompile(`^\s*\{\s*"`)

// ReadPrompt returns the request that a file holds or, for plain text, a chat with that as its system prompt.
func ReadPrompt(path string, maxBytes int64) (json.RawMessage, error) {
	text, err := readText(path, maxBytes)
	if failure, ok := errors.AsType[*fs.PathError](err); ok {
		err = failure.Err // the caller names the file
	}
	switch {
	case err != nil:
		return nil, err
	case len(bytes.TrimSpace(text)) == 0:
		return nil, errors.New("it is empty")
	case !utf8.Valid(text) || bytes.IndexByte(text, 0) >= 0:
		return nil, errors.New("it is not text; save it as UTF-8")
	case objectStart.Match(text) || json.Valid(text) || strings.EqualFold(filepath.Ext(path), ".json"):
		return text, checkRequest(text)
	}
	// No client sends the line endings of the editor that the file was saved in.
	system := strings.ReplaceAll(string(text), "\r\n", "\n")
	return json.Marshal(map[string]any{"messages": []map[string]string{{"role": "system", "content": system}}})
}

func readText(path string, maxBytes int64) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	text, err := io.ReadAll(io.LimitReader(transform.NewReader(file, unicode.BOMOverride(transform.Nop)), maxBytes+1))
	if int64(len(text)) > maxBytes {
		return nil, fmt.Errorf("it is larger than max_body, %s", humanize.IBytes(uint64(maxBytes)))
	}
	return text, err
}

func checkRequest(text []byte) error {
	var fields map[string]json.RawMessage
	err := json.Unmarshal(text, &fields)
	if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
		return fmt.Errorf("it is not valid JSON: line %d: %w", 1+bytes.Count(text[:syntax.Offset], []byte("\n")), err)
	}
	if err != nil || fields == nil {
		return errors.New(`it is JSON, but no request; write an object such as {"messages": [...]}`)
	}
	return nil
}
