package translate

import (
	"crypto/sha256"
	"encoding/hex"
	"regexp"
	"slices"
)

// This file gives a conversation the form that chat templates take: one system message, which comes first; then the
// user and the assistant in turns; and after the assistant's calls, one result for each.

const (
	noWords       = "..." // stands in for a turn that a strict template wants, and that nobody took
	reminderTag   = "<system-reminder>"
	missingResult = "[This call has no result.]"
	strayResult   = "[The result of an earlier tool call:]"
)

// arrange rewrites the messages as they were read into that form.
func (c *conversion) arrange() {
	rest := c.messages
	for i := range rest {
		rest[i].parts = slices.DeleteFunc(rest[i].parts, func(p part) bool { return p.text == "" })
	}
	// Moving a later system message to the front would change the start of the prompt, so only the leading ones count.
	system := message{role: "system"}
	for len(rest) > 0 && rest[0].isSystem() && rest[0].onlyText() {
		system.parts, rest = append(system.parts, rest[0].parts...), rest[1:]
	}
	c.messages = make([]message, 0, len(rest)+2)
	switch {
	case len(system.parts) == 0:
	case c.may(systemMessage) && (len(c.tools) == 0 || c.may(systemInLoop)):
		c.messages = append(c.messages, system)
	default:
		c.addUser(system.parts)
	}
	var reply message // the assistant's latest
	for len(rest) > 0 {
		end := 1
		for end < len(rest) && rest[end].isAssistant() == rest[0].isAssistant() {
			end++
		}
		if rest[0].isAssistant() {
			reply = c.addReply(rest[:end], end == len(rest))
		} else {
			c.addAnswers(reply.calls, rest[:end], end == len(rest))
		}
		rest = rest[end:]
	}
	if c.lastRole() == "system" && !c.may(noUser) {
		c.addUser([]part{{textPart, noWords}})
	}
	c.fitCallIDs()
}

func (c *conversion) lastRole() text {
	if len(c.messages) == 0 {
		return ""
	}
	return c.messages[len(c.messages)-1].role
}

// addReply joins a run of the assistant's messages.
func (c *conversion) addReply(run []message, last bool) message {
	reply := message{role: "assistant"}
	for _, m := range run {
		reply.parts, reply.reasoning, reply.calls = append(reply.parts, m.parts...), append(reply.reasoning, m.reasoning...), append(reply.calls, m.calls...)
	}
	if role := c.lastRole(); (role == "" || role == "system") && (!c.may(assistantFirst) || !c.may(noUser)) {
		c.addUser([]part{{textPart, noWords}})
	}
	if len(reply.parts)+len(reply.calls) == 0 && !last && !c.may(emptyAssistant) {
		reply.add(textPart, noWords)
	}
	// gpt-oss's template has one place for what comes before a call.
	if len(reply.calls) > 0 && len(reply.parts) > 0 && len(reply.reasoning) > 0 && !c.may(textAndThought) {
		reply.reasoning = append(reply.reasoning, `\n\n`)
		for _, p := range reply.parts {
			reply.reasoning = append(reply.reasoning, p.text)
		}
		reply.parts = nil
	}
	c.messages = append(c.messages, reply)
	return reply
}

// addAnswers takes all that stands between two of the assistant's messages: first the results of its calls, and then the user's words.
//
// A client's reminder joins the last result. As a user's message it would end the tool loop: many templates
// would then drop the loop's reasoning, which costs the model its thread and the prompt its cached prefix.
func (c *conversion) addAnswers(calls []call, run []message, last bool) {
	var results []message
	var reminders, words, shown []part
	for _, m := range run {
		switch {
		case m.role == "tool" && len(calls) > 0:
			if !m.onlyText() && (!c.Counted || !c.may(imageInResult)) {
				shown = append(shown, m.takeImages()...)
			}
			results = append(results, m)
		case m.role == "tool":
			words = append(append(words, part{textPart, strayResult}), m.parts...)
		case len(calls) > 0 && len(words) == 0 && m.isReminder():
			reminders = append(reminders, m.parts...)
		default:
			words = append(words, m.parts...)
		}
	}
	words = append(shown, words...)
	if !last || len(words) > 0 || len(results) == 0 {
		results = withMissing(results, calls)
	}
	if len(results) > 0 {
		c.addResults(calls, results)
		end := &c.messages[len(c.messages)-1]
		end.parts = append(end.parts, reminders...)
	}
	if len(words) > 0 || len(results) == 0 {
		c.addUser(words)
	}
}

// withMissing adds a result for each call that the client gave up on. Strict servers count them.
func withMissing(results []message, calls []call) []message {
	if len(results) >= len(calls) {
		return results
	}
	given := byCallID(results)
	for _, call := range calls {
		if _, ok := given[call.id]; !ok && len(results) < len(calls) {
			results = append(results, message{role: "tool", callID: call.id, parts: []part{{textPart, missingResult}}})
		}
	}
	return results
}

func byCallID(results []message) map[text]int {
	at := make(map[text]int, len(results))
	for i, m := range results {
		at[m.callID] = i
	}
	return at
}

// addResults follows the assistant's message. For a template that takes one call at a time, each call is followed by its own result.
func (c *conversion) addResults(calls []call, results []message) {
	results = inOrderOf(calls, results)
	if len(calls) == 1 || c.may(parallelCalls) {
		c.messages = append(c.messages, results...)
		return
	}
	c.messages[len(c.messages)-1].calls = calls[:1]
	for i, result := range results {
		if i > 0 && i < len(calls) {
			c.messages = append(c.messages, message{role: "assistant", calls: calls[i : i+1]})
		}
		c.messages = append(c.messages, result)
	}
}

// inOrderOf sorts results as their calls are. Most templates print no ids, so that only the order tells the model which is which.
func inOrderOf(calls []call, results []message) []message {
	if len(results) == 1 {
		return results
	}
	at, sorted := byCallID(results), make([]message, 0, len(results))
	for _, call := range calls {
		if i, ok := at[call.id]; ok {
			sorted = append(sorted, results[i])
			delete(at, call.id)
		}
	}
	if len(sorted) < len(results) { // the ids do not pair up
		return results
	}
	return sorted
}

func (c *conversion) addUser(parts []part) {
	switch c.lastRole() {
	case "user":
		end := &c.messages[len(c.messages)-1]
		end.parts = append(end.parts, parts...)
		return
	case "tool":
		if !c.may(userAfterResult) {
			c.messages = append(c.messages, plainMessage("assistant", noWords))
		}
	}
	c.messages = append(c.messages, message{role: "user", parts: parts})
}

func (m *message) isSystem() bool    { return m.role == "system" || m.role == "developer" }
func (m *message) isAssistant() bool { return m.role == "assistant" }

// isReminder tells what a client adds by itself from what its user says, which must keep the user's authority.
func (m *message) isReminder() bool {
	if !m.onlyText() {
		return false
	}
	begins := func(mark string) func(part) bool {
		return func(p part) bool { return p.text.begins(mark) }
	}
	if m.besideResults {
		return !slices.ContainsFunc(m.parts, begins("[Request interrupted by user"))
	}
	tagged := begins(reminderTag)
	return m.isSystem() || !slices.ContainsFunc(m.parts, func(p part) bool { return !tagged(p) })
}

// takeImages leaves a result its text. Chat has images only in the user's messages, though some servers take them anywhere.
func (m *message) takeImages() (taken []part) {
	m.parts = slices.DeleteFunc(m.parts, func(p part) bool {
		if p.kind == imagePart {
			taken = append(taken, p)
		}
		return p.kind == imagePart
	})
	return taken
}

var shortID = regexp.MustCompile(`^[a-zA-Z0-9]{9}$`)

// fitCallIDs gives Mistral's templates the nine letters and digits that they want. Others get
// the client's ids, because some models, such as Kimi, write their own and expect to see them again.
func (c *conversion) fitCallIDs() {
	kept := false
	fit := func(id *text) {
		if kept || shortID.MatchString(string(*id)) {
			return
		}
		if kept = c.may(anyCallID); !kept {
			sum := sha256.Sum256([]byte(*id))
			*id = text(hex.EncodeToString(sum[:])[:9])
		}
	}
	for i := range c.messages {
		m := &c.messages[i]
		if m.role == "tool" {
			fit(&m.callID)
		}
		for j := range m.calls {
			fit(&m.calls[j].id)
		}
	}
}
