package llamacpp

// PromptTokens implements backend.TokenSource. A rendering counts only if the engine's own count bears it out.
func (req *request) PromptTokens() []int32 {
	rendered := req.rendering.Load()
	if rendered == nil || len(rendered.texts) != 1 || len(rendered.texts[0]) != req.outcomeSoFar().PromptTokens {
		return nil
	}
	return rendered.texts[0]
}
