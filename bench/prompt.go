package bench

import (
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"strings"

	openai "github.com/sashabaranov/go-openai"
)

// A paragraph uses every word of every column once, in a shuffled order. So all
// paragraphs are equally long under any tokenizer that cuts at spaces, and two
// short probes give the length of any prompt.
const (
	paragraphSentences = 8
	paragraphWords     = paragraphSentences * len(columns)
	question           = "\n\nWho was where?"
)

var columns = [...][paragraphSentences]string{
	{"The", "A", "One", "That", "This", "Our", "Their", "Another"},
	{"old", "young", "quiet", "tall", "brave", "tired", "clever", "gentle"},
	{"farmer", "doctor", "sailor", "teacher", "painter", "baker", "driver", "soldier"},
	{"waited", "worked", "walked", "rested", "sang", "slept", "stood", "played"},
	{"near", "beside", "behind", "at", "by", "beyond", "outside", "opposite"},
	{"the", "a", "one", "that", "this", "our", "their", "another"},
	{"river.", "market.", "bridge.", "garden.", "station.", "forest.", "castle.", "harbor."},
}

// Text is a run of plain sentences, each word after a space. A seed always
// gives the same text, and two seeds' texts part within a few words.
func Text(seed uint64, words int) string {
	random := rand.New(rand.NewPCG(seed, 0))
	order := columns
	var text strings.Builder
	for i := range words {
		if i%paragraphWords == 0 {
			for c := range order {
				random.Shuffle(paragraphSentences, func(a, b int) { order[c][a], order[c][b] = order[c][b], order[c][a] })
			}
		}
		text.WriteByte(' ')
		text.WriteString(order[i%len(order)][i%paragraphWords/len(order)])
	}
	return text.String()
}

// ErrNoUsage is a server whose tokens cannot be counted.
var ErrNoUsage = errors.New("the engine's streams have no usage.prompt_tokens, so prompts cannot be sized; it must support stream_options.include_usage")

// Sizer writes prompts of a given length in one model's own tokens.
type Sizer struct {
	overhead      float64 // the chat template and the question
	tokensPerWord float64
}

// NewSizer measures the model's tokenizer and template with two short requests.
func NewSizer(ctx context.Context, client *Client, model string) (Sizer, error) {
	var counts [2]int
	for paragraphs := range counts {
		// One paragraph is the least, as some templates trim the space that it starts with.
		prompt := Text(math.MaxUint64-uint64(paragraphs), (paragraphs+1)*paragraphWords) + question
		reply, err := client.Chat(ctx, Question(model, prompt, 1))
		if err != nil && !errors.Is(err, ErrNoToken) {
			return Sizer{}, fmt.Errorf("a short request for model %q failed: %w", model, err)
		}
		counts[paragraphs] = reply.PromptTokens
	}
	paragraph := counts[1] - counts[0]
	if counts[0] <= 0 || paragraph <= 0 {
		return Sizer{}, ErrNoUsage
	}
	return Sizer{float64(counts[0] - paragraph), float64(paragraph) / float64(paragraphWords)}, nil
}

// Words is how many words of Text make that many tokens.
func (s Sizer) Words(tokens int) int { return int(math.Round(float64(tokens) / s.tokensPerWord)) }

// Prompt is a user message that makes a whole prompt of that many tokens, give or take a few.
func (s Sizer) Prompt(seed uint64, tokens int) string {
	return Text(seed, max(1, s.Words(tokens-int(s.overhead)))) + question
}

// Question is a chat request with one user message.
func Question(model, message string, maxTokens int) openai.ChatCompletionRequest {
	return openai.ChatCompletionRequest{
		Model:     model,
		Messages:  []openai.ChatCompletionMessage{{Role: openai.ChatMessageRoleUser, Content: message}},
		MaxTokens: maxTokens,
	}
}
