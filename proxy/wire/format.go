// Package wire knows the inference APIs: what shapes a prompt, what counts as a
// token, where the counts are, and what an error looks like. Each API is one file.
//
// Invariant: a body is read and edited in place, never re-marshalled.
package wire

import (
	"unsafe"

	"github.com/tidwall/gjson"
)

// Format is one API.
type Format struct {
	Path string
	// Optional marks an API that not every engine has.
	Optional bool

	// native marks llama.cpp's own APIs, whose prompts and replies have shapes of their own.
	native bool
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
	// errorObject defaults to OpenAI's. With typedErrors, an error's body says "type": "error", and so does its event's name.
	errorObject func(Error) errorObject
	typedErrors bool
	// errorEvents, if set, ends a stream in an error.
	errorEvents func(status int, object errorObject) []byte
}

// Formats lists the APIs that are hashed and timed.
var Formats = []*Format{Chat, Completions, Responses, Messages, Completion, Infill}

// view reads bytes as a string without copying. They must not change while it, or anything parsed from it, is in use.
func view(b []byte) string { return unsafe.String(unsafe.SliceData(b), len(b)) }
