package wire

// Completions is OpenAI's text completions API.
var Completions = &Format{
	Path: "/v1/completions",
	parts: func(body value) []Part {
		if prompt := body.Get("prompt"); !prompt.IsNull() {
			return []Part{{Kind: Message, value: prompt}}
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
