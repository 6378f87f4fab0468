package translate

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/cespare/xxhash/v2"
)

// This file deals with what the model cannot be given. A client sends its whole history with every turn, and its user
// cannot take anything out, so a refusal would end the session. The model therefore gets a note in its place, which is
// the same every time. Only what has just been attached is refused, since its sender can still do without it.

// leaveOut puts a note in the place of v, or refuses v's field key. A tool's result is never refused: the model asked for it, and can do without.
func (c *conversion) leaveOut(m *message, v value, key, what, advice string) {
	c.note(m, what)
	if !c.unanswered || m.role == "tool" {
		return
	}
	attachment := xxhash.Sum64String(without(v, "cache_control"))
	switch {
	case c.refusal == nil && c.isNew(v, attachment):
		c.refuse(v, key, "%s cannot be given to this model. %s", what, advice)
		c.refusal.Digests = []uint64{attachment}
		if c.newest != nil {
			c.refusal.Digests = append(c.refusal.Digests, c.newest.digest)
		}
	case c.refusal != nil && c.refusal.Digests != nil: // one error stands for all that was attached
		c.refusal.Digests = append(c.refusal.Digests, attachment)
	}
}

// isNew reports whether an attachment that the model has not answered yet is to be refused. Before the last
// message that happens only once, since the client may be keeping a refused message in its history.
func (c *conversion) isNew(v value, attachment uint64) bool {
	if c.newest == nil {
		return c.Refused != nil && !c.Refused(attachment)
	}
	if c.newest.digest == 0 {
		c.newest.findRefused(c.Refused)
	}
	return v.OffsetIn(c.newest.entry.Raw()) >= c.newest.oldBytes
}

// newEntry is a message or an item in a request's newest part.
type newEntry struct {
	entry    value
	digest   uint64 // 0 until findRefused
	oldBytes int    // how much of its start was refused before
}

// findRefused looks for a refused message at the start of this one. Claude Code keeps such a message, and adds
// its user's next words to it. It also sends it again by itself, with its reminders and white space put otherwise.
func (e *newEntry) findRefused(refused func(digest uint64) bool) {
	sum := xxhash.New()
	for p := range e.entry.Get("content").Children() {
		words := strings.TrimSpace(p.Get("text").Text())
		if strings.HasPrefix(words, reminderTag) {
			continue
		}
		if refused != nil && refused(sum.Sum64()) {
			e.oldBytes = p.OffsetIn(e.entry.Raw())
		}
		if words == "" && p.IsObject() {
			words = without(p, "cache_control")
		}
		_, _ = sum.WriteString(words + "\x00") // it cannot fail
	}
	e.digest = sum.Sum64()
}

func (c *conversion) note(m *message, what string) {
	c.leftOut++
	note := escape("[Left out here: " + what + ", which this model cannot be given.]")
	if m.isAssistant() { // its parts are joined with nothing between them
		note += `\n`
	}
	m.add(textPart, note)
}

// leaveOutType is leaveOut for a block, part or item of a type that chat does not have.
func (c *conversion) leaveOutType(m *message, v value, known string) {
	c.need(v, "type")
	c.leaveOut(m, v, "type", fmt.Sprintf("content of type %.60q", v.Get("type").Text()), "Use "+known+", or leave it out.")
}

func (c *conversion) leaveOutFile(m *message, v value, key string) {
	what := "a file"
	if name := cmp.Or(v.Get("title").Text(), v.Get("filename").Text()); name != "" {
		what = fmt.Sprintf("the file %.100q", name)
	}
	c.leaveOut(m, v, key, what, "Send its text, or its pages as images.")
}

// addImage adds the image that v's field key holds, if the server takes it.
func (c *conversion) addImage(m *message, v value, key string, url text) {
	this := nthImage(c.imageCount)
	c.imageCount++
	switch {
	case m.isAssistant() || !c.may(images):
		c.leaveOut(m, v, key, "an image", "It takes only text: leave the image out, or use a model with vision.")
	case !c.may(this):
		c.leaveOut(m, v, key, "an image", "The engine refuses it: send it as PNG or JPEG, or send fewer images.")
	default:
		c.images[this] = url
		m.add(imagePart, url)
	}
}

// readEntries reads a conversation's messages or items. Its newest part is the last one, not counting system messages after that.
// The user's messages right before it are unanswered too, if it is the user's own or the start of the reply.
func (c *conversion) readEntries(entries value, read func(value)) {
	newest, unanswered, i, before := 0, 0, 0, ""
	for entry := range entries.Children() {
		if role := entry.Get("role").Text(); role != "system" && role != "developer" {
			if before != "user" || role != "user" && role != "assistant" {
				unanswered = i
			}
			newest, before = i, role
		}
		i++
	}
	i, c.inEntries = 0, true
	for entry := range entries.Children() {
		c.unanswered = i >= unanswered
		if i >= newest {
			c.newest = &newEntry{entry: entry}
		}
		read(entry)
		i++
	}
}

// hostedTool deals with a tool that only the API's maker knows or runs. One that an earlier turn brought in cannot be taken back.
func (c *conversion) hostedTool(tool value, known string) {
	if (c.SkipHostedTools || c.inEntries && c.newest == nil) && tool.Get("type").IsString() {
		c.leftOut++
		return
	}
	c.refuseType(tool, known)
}
