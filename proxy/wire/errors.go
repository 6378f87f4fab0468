package wire

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net/http"
	"regexp"

	"github.com/tidwall/gjson"

	"rekindle/internal/translate"
)

// Error is a failure of rekindle's own, or an engine's that has to go into a stream.
type Error struct {
	Status  int
	Code    string
	Message string
	Param   string // the request's field that is at fault, if one is
	// ForTenant is what a tenant is told in place of a Message that has an engine's address, log or settings.
	ForTenant string
}

func (e Error) Error() string { return e.Message }

func (e Error) kind() string {
	switch {
	case e.Status == http.StatusUnauthorized:
		return "authentication_error"
	case e.Status == http.StatusForbidden:
		return "permission_error"
	case e.Status == http.StatusTooManyRequests:
		return "rate_limit_error"
	case e.Status >= http.StatusInternalServerError:
		return "server_error"
	}
	return "invalid_request_error"
}

// errorObject is the member "error" of an error's body. An engine's may have fields of its own.
type errorObject = map[string]any

func openAIError(e Error) errorObject {
	var param any
	if e.Param != "" {
		param = e.Param
	}
	return errorObject{"message": e.Message, "type": e.kind(), "param": param, "code": e.Code}
}

func (f *Format) objectOf(e Error) errorObject {
	if f.errorObject != nil {
		return f.errorObject(e)
	}
	return openAIError(e)
}

func (f *Format) wrap(object errorObject) map[string]any {
	if f.typedErrors {
		return map[string]any{"type": "error", "error": object}
	}
	return map[string]any{"error": object}
}

// ErrorBody is e in the API's own shape.
func (f *Format) ErrorBody(e Error) []byte {
	body, _ := json.Marshal(f.wrap(f.objectOf(e))) // strings only
	return body
}

const contextError = "exceed_context_size_error" // llama.cpp's type for a prompt that is too long

var tooLong = regexp.MustCompile(contextError + `|context_length_exceeded|maximum context length|longer than the (maximum model|model's context) length`)

// SaysTooLong reports whether an engine's error is that the prompt does not fit its context.
func SaysTooLong(status int, body []byte) bool {
	return status == http.StatusBadRequest && tooLong.Match(body)
}

// TranslatedErrorBody is ErrorBody for e, which a chat server gave as body. It keeps the server's own fields,
// and says of a prompt that is too long what the API's agents wait for before they compact their history.
func (f *Format) TranslatedErrorBody(e Error, body []byte) []byte {
	if SaysTooLong(e.Status, body) {
		if e.Code = "context_length_exceeded"; f == Messages {
			e.Message = "prompt is too long: " + e.Message
		}
	}
	object := f.objectOf(e)
	for key, value := range gjson.GetBytes(body, "error").Map() {
		if _, own := object[key]; !own && key != "code" && key != "param" || key == "type" && value.Str == contextError {
			object[key] = value.Value()
		}
	}
	encoded, _ := json.Marshal(f.wrap(object)) // plain data
	return encoded
}

// ErrorEvent is e for a stream whose status has already gone out.
func (f *Format) ErrorEvent(e Error) []byte { return f.eventsFor(e.Status, f.objectOf(e)) }

// EngineErrorEvent is ErrorEvent for an engine's refusal. It keeps the type, the code and every other field that the engine gave.
func (f *Format) EngineErrorEvent(status int, body []byte) []byte {
	given := gjson.GetBytes(body, "error")
	message := cmp.Or(translate.EngineMessage(body), fmt.Sprintf("The engine answered %d with no stream: %.200q.", status, body))
	object := f.objectOf(Error{Status: status, Code: "engine_error", Message: message})
	if !given.Exists() && gjson.GetBytes(body, "message").Exists() { // older vLLM has the fields at the top
		given = gjson.ParseBytes(body)
	}
	if given.IsObject() {
		_ = json.Unmarshal([]byte(given.Raw), &object) // what is cut short leaves the fields above
	}
	return f.eventsFor(status, object)
}

func (f *Format) eventsFor(status int, object errorObject) []byte {
	switch {
	case f.errorEvents != nil:
		return f.errorEvents(status, object)
	case f.typedErrors:
		return appendEvent(nil, "error", f.wrap(object))
	}
	return appendEvent(nil, "", f.wrap(object))
}

func appendEvent(events []byte, name string, data any) []byte {
	if name != "" {
		events = fmt.Appendf(events, "event: %s\n", name)
	}
	encoded, _ := json.Marshal(data) // plain data
	return fmt.Appendf(events, "data: %s\n\n", encoded)
}
