package wire

import (
	"encoding/json"
	"regexp"
	"strings"
)

// MoveProjectTextHeader, with the value 1, asks for MoveProjectText. `rekindle launch` has the agents send it.
const MoveProjectTextHeader = "Rekindle-Move-Project-Text"

// projectTexts match, in their first group, what coding agents write about the project in their system prompts.
// Most templates print the tools after the system prompt, so one path there makes every project compute them anew.
var projectTexts = []*regexp.Regexp{
	// Claude Code's section on its memory. Its own switch moves that only with --print.
	regexp.MustCompile(`(?s)\n(# [\w ]*[Mm]emory\n\nYou have a persistent,? file-based memory .*?)(?:\n# |$)`),
	// Codex's line in a project that it may write to.
	regexp.MustCompile(`\n( ?The writable roots? (?:is|are) .*\n)`),
	// opencode's folder and date, and the project's instructions and skills, which follow them.
	regexp.MustCompile(`(?s)\n(Here is some useful information about the environment you are running in:\n<env>.*)`),
}

// MoveProjectText moves what a coding agent says of its project from the system prompt to the start of the user's
// first message, in a Messages or Responses request. The model still reads all of it. Any other body stays as it is.
func MoveProjectText(path string, body []byte) []byte {
	return spliced(path, body, func(f *Format, parts []Part) (splices []splice) {
		blockType, ok := map[*Format]string{Messages: "text", Responses: "input_text"}[f]
		if !ok {
			return nil
		}
		var moved []string
		for _, p := range parts {
			content := p.value
			if p.Kind == Message {
				content = p.value.Get("content")
			}
			if p.IsTurn() {
				if p.Kind != Message || roleOf(p.value) != UserRole || moved == nil {
					return nil
				}
				with, ok := withFirstBlock(content, blockType, "<system-reminder>\n"+strings.Join(moved, "\n\n")+"\n</system-reminder>\n")
				if !ok {
					return nil
				}
				return append(splices, splice{content, with})
			}
			for _, text := range textsOf(content) {
				if kept, taken := cutProjectText(text.Text()); taken != nil {
					splices, moved = append(splices, splice{text, quote(kept)}), append(moved, taken...)
				}
			}
		}
		return nil // there is no message to move it to
	})
}

func textsOf(content value) (texts []value) {
	if content.IsString() {
		return []value{content}
	}
	for block := range content.Children() {
		if text := block.Get("text"); text.IsString() {
			texts = append(texts, text)
		}
	}
	return texts
}

func cutProjectText(text string) (kept string, taken []string) {
	for _, pattern := range projectTexts {
		if at := pattern.FindStringSubmatchIndex(text); at != nil {
			taken = append(taken, strings.TrimSpace(text[at[2]:at[3]]))
			text = text[:at[2]] + text[at[3]:]
		}
	}
	return text, taken
}

// withFirstBlock returns a message's content as a list of blocks that begins with text.
func withFirstBlock(content value, blockType, text string) (string, bool) {
	block := func(quoted string) string { return `{"type":"` + blockType + `","text":` + quoted + `}` }
	blocks := []string{block(quote(text))}
	switch {
	case content.IsString():
		blocks = append(blocks, block(content.Raw()))
	case content.IsArray():
		for b := range content.Children() {
			blocks = append(blocks, b.Raw())
		}
	default:
		return "", false
	}
	return "[" + strings.Join(blocks, ",") + "]", true
}

func quote(text string) string {
	quoted, _ := json.Marshal(text) // a string always can be
	return string(quoted)
}
