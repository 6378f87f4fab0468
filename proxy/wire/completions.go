package wire

import "github.com/tidwall/gjson"

// Completions is OpenAI's text completions API.
var Completions = &Format{
	Path: "/v1/completions",
	parts: func(body object) []Part {
		if prompt := body.get("prompt"); prompt.Type != gjson.Null {
			return []Part{{Kind: Message, Value: prompt}}
		}
		return nil
	},
	options:       []string{"suffix", "add_special_tokens", "lora", "adapters"},
	usageOptional: true,
	event:         choicesEvent,
	usage:         completionUsage,
	usagePaths:    Chat.usagePaths,
	cachedField:   Chat.cachedField,
}
