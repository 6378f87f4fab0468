package backend

// TokenSource is an ActiveRequest that can tell which tokens the engine made of its prompt.
// Comparing them shows what the request's text cannot, such as a date that the chat template printed.
type TokenSource interface {
	// PromptTokens is called after Finish, and must be quick unless the prompt missed. It returns
	// as many of the leading tokens as are known, which may be none. The caller does not change them.
	PromptTokens() []int32
}
