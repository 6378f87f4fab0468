// Package wire knows the inference APIs: what shapes a prompt, what counts as a
// token, where the counts are, and what an error looks like. Each API is one file.
//
// Invariant: a body is read and edited in place, never re-marshalled.
package wire

import (
	"encoding/json"
	"net/http"
	"unsafe"

	"github.com/tidwall/gjson"
)

// Format is one API.
type Format struct {
	Path string
	// Optional marks an API that not every engine has.
	Optional bool

	// parts lists what makes up the prompt, in order.
	parts func(body value) []Part
	// options name the other fields that shape it.
	options []string
	// usageOptional streams carry counts only when asked.
	usageOptional bool
	// event reads the data of one stream event.
	event func(data gjson.Result, r *Reply) Event
	// usage reads one usage object; usagePaths say where a reply or event may have one.
	usage      func(usage gjson.Result, r *Reply)
	usagePaths []string
	// cachedField is the cached count within a usage object, and uncachedField its complement, if it has one.
	cachedField, uncachedField string
	// errorBody defaults to OpenAI's shape; errorEvent names the event that carries one in a stream.
	errorBody  func(Error) any
	errorEvent func(Error) (name string, data any)
}

// Formats lists the APIs that are hashed and timed.
var Formats = []*Format{Chat, Completions, Responses, Messages}

// Error is a failure of rekindle's own, or an engine's that has to go into a stream.
type Error struct {
	Status  int
	Code    string
	Message string
	Param   string // the request's field that is at fault, if one is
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

func openAIError(e Error) any {
	var param any
	if e.Param != "" {
		param = e.Param
	}
	return map[string]any{"error": map[string]any{"message": e.Message, "type": e.kind(), "param": param, "code": e.Code}}
}

// ErrorBody is e in the API's own shape.
func (f *Format) ErrorBody(e Error) []byte {
	shape := openAIError
	if f.errorBody != nil {
		shape = f.errorBody
	}
	body, _ := json.Marshal(shape(e)) // strings only
	return body
}

// ErrorEvent is e for a stream whose status has already gone out.
func (f *Format) ErrorEvent(e Error) []byte {
	if f.errorEvent == nil {
		return []byte("data: " + string(f.ErrorBody(e)) + "\n\n")
	}
	name, data := f.errorEvent(e)
	encoded, _ := json.Marshal(data) // strings only
	return []byte("event: " + name + "\ndata: " + string(encoded) + "\n\n")
}

// view reads bytes as a string without copying. They must not change while it, or anything parsed from it, is in use.
func view(b []byte) string { return unsafe.String(unsafe.SliceData(b), len(b)) }
