package wire

import (
	"bytes"
	"fmt"
	"net/http"

	"rekindle/internal/jsontree"

	"github.com/tidwall/gjson"
)

// MaxMessages bounds the messages, or input items, of one request.
const MaxMessages = 100_000

// A body shorter than this cannot have too many messages, and its tree is small.
const smallBody = 2 * MaxMessages

// Measure estimates the memory that Parse will take for a body's structure. It
// builds nothing, so a body with too many messages is refused before it costs any.
func Measure(body []byte) (memory int64, err error) {
	const perMessage = 512 // its part, prefix hash and outline
	values := jsontree.MostValues(body)
	messages := 0
	if len(body) >= smallBody && values >= MaxMessages/10 {
		gjson.Parse(view(bytes.TrimPrefix(body, byteOrderMark))).ForEach(func(key, list gjson.Result) bool {
			if key.Str == "messages" || key.Str == "input" {
				messages = max(messages, int(list.Get("#").Int()))
			}
			return true
		})
	}
	if messages > MaxMessages {
		return 0, Error{Status: http.StatusRequestEntityTooLarge, Code: "too_many_messages", Message: fmt.Sprintf(
			"The request has %d messages, and the limit is %d. Leave the oldest out, or join some.", messages, MaxMessages)}
	}
	return treeBytes(values) + int64(messages)*perMessage, nil
}

// MeasureTree estimates the memory that Unambiguous will take.
func MeasureTree(body []byte) int64 {
	if !isObject(body) {
		return 0
	}
	return treeBytes(jsontree.MostValues(body))
}

func treeBytes(values int) int64 {
	const perNode = 64
	return int64(min(values, MaxValues)) * perNode
}
