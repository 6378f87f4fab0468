package wire

import "strings"

// Role says who speaks in a part, in the same terms for every API.
type Role uint8

// The roles.
const (
	UserRole      Role = iota
	SystemRole         // developer messages too
	AssistantRole      // its tool calls and reasoning items too
	ResultRole         // of a tool call
	ToolsRole          // the list of tools
)

// Piece says what a string within a part is.
type Piece uint8

// The kinds of piece.
const (
	Text      Piece = iota
	Reasoning       // the model's, sent back to it
	ToolEnd         // has no text, and follows the pieces of each tool
)

func roleOf(message value) Role {
	switch role, kind := message.Get("role").Text(), message.Get("type").Text(); {
	case role == "system", role == "developer":
		return SystemRole
	case role == "assistant", kind == "reasoning", strings.HasSuffix(kind, "_call"):
		return AssistantRole
	case role == "tool", role == "function", strings.HasSuffix(kind, "_output"), kind == "tool_result":
		return ResultRole
	}
	return UserRole
}

// IsTurn reports whether the part is a message of the conversation, and not its system prompt or tools.
func (p Part) IsTurn() bool {
	return p.Kind != Tools && p.Kind != System && (p.Kind != Message || roleOf(p.value) != SystemRole)
}

// Walk visits the strings of a part that a chat template would print, whatever
// the JSON's spelling, and returns the part's role. start learns that role first,
// except that a user's message may turn out to hold only the results of tools.
func (p Part) Walk(start func(Role), visit func(Piece, string)) Role {
	w := walker{visit: visit}
	switch p.Kind {
	case Tools:
		start(ToolsRole)
		for tool := range p.value.Children() {
			w.value(tool, Text)
			visit(ToolEnd, "")
		}
		return ToolsRole
	case System:
		w.role = SystemRole
	case Message:
		w.role = roleOf(p.value)
	}
	start(w.role)
	w.content(p.value, Text)
	return w.role
}

type walker struct {
	visit func(Piece, string)
	role  Role
}

func (w *walker) content(content value, piece Piece) {
	switch {
	case content.IsArray():
		for block := range content.Children() {
			w.content(block, piece)
		}
	case content.IsObject():
		w.block(content, piece)
	case w.role == AssistantRole && strings.Contains(content.Text(), "</think>"):
		thought, answer, _ := strings.Cut(content.Text(), "</think>")
		w.visit(Reasoning, thought)
		w.text(answer, piece)
	default:
		w.value(content, piece)
	}
}

func (w *walker) block(block value, piece Piece) {
	switch block.Get("type").Text() {
	case "thinking", "redacted_thinking", "reasoning":
		piece = Reasoning
	case "tool_result":
		w.role = ResultRole
	}
	for _, member := range block.Sorted(make([]value, 0, 6)) {
		switch member.Key() {
		case "role", "type", "status", "cache_control":
		case "id":
			if !isItem(block) {
				w.value(member, piece)
			}
		case "reasoning", "reasoning_content", "reasoning_details", "thinking":
			w.value(member, Reasoning)
		case "content", "text", "tool_calls", "function":
			w.content(member, piece)
		default:
			w.value(member, piece)
		}
	}
}

func (w *walker) value(v value, piece Piece) {
	switch {
	case v.IsNull():
	case v.IsString():
		w.text(v.Text(), piece)
	case v.IsObject(), v.IsArray():
		for inner := range v.Children() {
			if inner.Key() != "cache_control" {
				w.text(inner.Key(), piece)
				w.value(inner, piece)
			}
		}
	default:
		w.visit(piece, v.Raw())
	}
}

func (w *walker) text(text string, piece Piece) {
	if text != "" {
		w.visit(piece, text)
	}
}
