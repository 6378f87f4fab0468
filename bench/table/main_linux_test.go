//go:build e2e

package table_test

import (
	"testing"

	"github.com/sashabaranov/go-openai"

	"rekindle/bench/rig/rigtest"
)

func TestMain(m *testing.M) { rigtest.Main(m) }

var must = rigtest.Must

type object = map[string]any

type transcript []openai.ChatCompletionMessage

func (c transcript) with(role, text string) transcript {
	return append(c[:len(c):len(c)], openai.ChatCompletionMessage{Role: role, Content: text})
}
