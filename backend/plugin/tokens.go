package plugin

// notePrompt keeps the tokens with which a plugin begins a request. A batch of prompts has no one list. The caller holds mu.
func (req *request) notePrompt(call message, tokens []int32) {
	if call.Op != "match" || !call.Begin {
		return
	}
	req.prompts++
	req.tokens = tokens
	if req.prompts > 1 {
		req.tokens = nil
	}
}

// PromptTokens implements backend.ActiveRequest.
func (req *request) PromptTokens() []int32 {
	s := req.adapter.server
	s.mu.Lock()
	defer s.mu.Unlock()
	return req.tokens
}
