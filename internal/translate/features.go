package translate

import (
	"slices"
	"strconv"
	"strings"
)

// Feature is something that a chat may hold, and that some servers or chat templates cannot take.
// For each there is another form, which the translation uses once Options.Lacks says so.
type Feature string

const (
	images          Feature = "images"
	imageInResult   Feature = "an image in a tool's result"
	parallelCalls   Feature = "parallel calls"
	systemMessage   Feature = "a system message"
	systemInLoop    Feature = "a system message in a tool loop"
	anyCallID       Feature = "call ids of any length"
	userAfterResult Feature = "a user's message after a tool's result"
	assistantFirst  Feature = "a chat that the assistant opens"
	noUser          Feature = "a chat with no user"
	textAndThought  Feature = "both text and reasoning before a call"
	emptyAssistant  Feature = "an empty reply"

	// These two are followed by an effort's name, and by an image's place among those of its request.
	effortPrefix = "reasoning effort "
	imagePrefix  = "image "
)

// Silent reports whether a server that lacks f may drop it without an error, so that only a token count shows it.
func (f Feature) Silent() bool {
	return f == images || f == imageInResult || f == parallelCalls || f == systemInLoop
}

// OfImages reports whether f is about images in general.
func (f Feature) OfImages() bool { return f == images || f == imageInResult }

// OneImage reports whether f is one image of a request, so that it says nothing about other requests.
func (f Feature) OneImage() bool { return strings.HasPrefix(string(f), imagePrefix) }

func nthImage(n int) Feature { return Feature(imagePrefix + strconv.Itoa(n)) }

// may reports whether the chat may use f, and notes that it does if so.
func (c *conversion) may(f Feature) bool {
	if c.Lacks != nil && c.Lacks(f) {
		return false
	}
	if f.OneImage() || !slices.Contains(c.general, f) {
		c.uses = append(c.uses, f)
		if !f.OneImage() {
			c.general = append(c.general, f)
		}
	}
	return true
}

// The messages that probes are made of.
const (
	blackSquare = "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAAEAAAABACAIAAAAlC+aJAAAAIklEQVR42u3BAQ0AAADCoPdPbQ8HFAAAAAAAAAAAAAAA8G4wQAAB7OHIlwAAAABJRU5ErkJggg=="

	asked    = `{"role":"user","content":"Hi."}`
	answered = `{"role":"assistant","content":"Hello."}`
	filler   = ` This sentence is here to take up some tokens, so that their number shows whether it was kept.`
)

func probeCall(id, path string) string {
	return `{"id":"` + id + `","type":"function","function":{"name":"read","arguments":"{\"path\":\"` + path + `\"}"}}`
}

func probeCalls(calls ...string) string {
	return `{"role":"assistant","content":"","tool_calls":[` + strings.Join(calls, ",") + `]}`
}

func probeResult(id, content string) string {
	return `{"role":"tool","tool_call_id":"` + id + `","content":` + content + `}`
}

func withImage(url text) string {
	return `[{"type":"text","text":"Hi."},{"type":"image_url","image_url":{"url":` + url.quoted() + `}}]`
}

// Probe returns two tiny chat requests that differ in one of the features that c uses. A server lacks the feature if it
// takes the control and refuses the trial or, for a silent one, counts no more tokens in the trial.
// Only the probe of one image holds anything of the client's prompt.
func (c *Chat) Probe(f Feature) (control, trial []byte) {
	const first, second, result = "call00001", "call00002", `"Hi."`
	loop := func(id, content string) string {
		return asked + "," + probeCalls(probeCall(id, "a")) + "," + probeResult(id, content)
	}
	without, with, field := asked, asked, ""
	switch f {
	case images:
		with = `{"role":"user","content":` + withImage(blackSquare) + `}`
	case imageInResult:
		without, with = loop(first, result), loop(first, withImage(blackSquare))
	case parallelCalls:
		// A template that shows only the first call still shows both results, so both chats have both.
		results := "," + probeResult(first, result) + "," + probeResult(second, result)
		without = asked + "," + probeCalls(probeCall(first, "a")) + "," + probeResult(first, result) + "," + probeCalls(probeCall(second, "a")) + "," + probeResult(second, result)
		with = asked + "," + probeCalls(probeCall(first, "a"), probeCall(second, strings.Repeat(filler, 8))) + results
	case systemMessage:
		with = `{"role":"system","content":"Help."},` + asked
	case systemInLoop:
		without = `{"role":"system","content":"Help."},` + loop(first, result)
		with = `{"role":"system","content":"Help.` + filler + `"},` + loop(first, result)
	case anyCallID:
		without, with = loop(first, result), loop("call_0123456789-abcd_ef", result)
	case userAfterResult:
		without, with = loop(first, result), loop(first, result)+","+asked
	case textAndThought:
		without = loop(first, result)
		with = strings.Replace(without, `"content":""`, `"content":"Hello.","reasoning_content":"Hm."`, 1)
	case assistantFirst:
		with = answered + "," + asked
	case noUser:
		with = `{"role":"system","content":"Help."}`
	case emptyAssistant:
		with = asked + `,{"role":"assistant","content":""},` + asked
	default:
		if effort, ok := strings.CutPrefix(string(f), effortPrefix); ok {
			field = `"reasoning_effort":` + quote(effort) + ","
		} else {
			with = `{"role":"user","content":` + withImage(c.images[f]) + `}`
		}
	}
	head := "{" + c.weights + `"max_tokens":1,`
	return []byte(head + `"messages":[` + without + "]}"), []byte(head + field + `"messages":[` + with + "]}")
}

// weightsFields are the members that choose the model, each with a comma after it. A probe without them could make a server load another.
func (c *conversion) weightsFields() (members string) {
	for _, key := range []string{"model", "adapters", "draft_model"} {
		if json := c.fields[key]; json != "" {
			members += `"` + key + `":` + json + ","
		}
	}
	return members
}

// setEffort leaves out an effort that the template does not know. Clients send their own maker's names for it with every request.
func (c *conversion) setEffort(effort value) {
	const longestName = 16
	if name := effort.Text(); name != "" && len(name) <= longestName && c.may(Feature(effortPrefix+name)) {
		c.setFrom("reasoning_effort", effort)
	}
}
