package wire

import (
	"slices"
	"strings"

	"github.com/tidwall/gjson"
)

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

func roleOf(message object) Role {
	switch role, kind := message.get("role").Str, message.get("type").Str; {
	case role == "system", role == "developer":
		return SystemRole
	case role == "assistant", kind == "reasoning", strings.HasSuffix(kind, "_call"):
		return AssistantRole
	case role == "tool", role == "function", strings.HasSuffix(kind, "_output"), kind == "tool_result":
		return ResultRole
	}
	return UserRole
}

// Walk visits the strings of a part that a chat template would print, whatever
// the JSON's spelling, and returns the part's role. start learns that role first,
// except that a user's message may turn out to hold only the results of tools.
func (p Part) Walk(start func(Role), visit func(Piece, string)) Role {
	w := walker{visit: visit}
	var message object
	switch {
	case p.Kind == Tools:
		start(ToolsRole)
		p.Value.ForEach(func(_, tool gjson.Result) bool {
			w.value(tool, Text)
			visit(ToolEnd, "")
			return true
		})
		return ToolsRole
	case p.Kind == System:
		w.role = SystemRole
	case p.Value.IsObject():
		message = membersOf(p.Value, make(object, 0, 6))
		w.role = roleOf(message)
	}
	if start(w.role); message == nil {
		w.content(p.Value, Text)
	} else {
		w.block(message, Text)
	}
	return w.role
}

type walker struct {
	visit func(Piece, string)
	role  Role
}

func (w *walker) content(value gjson.Result, piece Piece) {
	switch {
	case value.IsArray():
		value.ForEach(func(_, block gjson.Result) bool {
			w.content(block, piece)
			return true
		})
	case value.IsObject():
		w.block(membersOf(value, make(object, 0, 6)), piece)
	case w.role == AssistantRole && strings.Contains(value.Str, "</think>"):
		thought, answer, _ := strings.Cut(value.Str, "</think>")
		w.visit(Reasoning, thought)
		w.value(gjson.Result{Type: gjson.String, Str: answer}, piece)
	default:
		w.value(value, piece)
	}
}

func (w *walker) block(block object, piece Piece) {
	switch block.get("type").Str {
	case "thinking", "redacted_thinking", "reasoning":
		piece = Reasoning
	case "tool_result":
		w.role = ResultRole
	}
	slices.SortStableFunc(block, func(a, b member) int { return strings.Compare(a.key, b.key) })
	for _, m := range block {
		switch m.key {
		case "role", "type", "status", "cache_control":
		case "reasoning", "reasoning_content", "reasoning_details", "thinking":
			w.value(m.value, Reasoning)
		case "content", "text", "tool_calls", "function":
			w.content(m.value, piece)
		default:
			w.value(m.value, piece)
		}
	}
}

func (w *walker) value(value gjson.Result, piece Piece) {
	switch value.Type {
	case gjson.Null:
	case gjson.String:
		if value.Str != "" {
			w.visit(piece, value.Str)
		}
	case gjson.JSON:
		value.ForEach(func(key, inner gjson.Result) bool {
			if key.Str != "cache_control" {
				if key.Str != "" {
					w.visit(piece, key.Str)
				}
				w.value(inner, piece)
			}
			return true
		})
	default:
		w.visit(piece, value.Raw)
	}
}
