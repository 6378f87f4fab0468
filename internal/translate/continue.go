package translate

import (
	"github.com/tidwall/gjson"

	"rekindle/internal/jsontree"
)

// Continue returns a Responses request with earlier items put before its own, and with no previous_response_id.
// Each of earlier is a JSON array. The other fields stay as they were written.
func Continue(body []byte, earlier ...[]byte) ([]byte, error) {
	scanner := jsontree.NewScanner()
	defer scanner.Release()
	request, err := scanner.Scan(body)
	if err != nil {
		return nil, err
	}
	out := buffer("{")
	for member := range request.Children() {
		if key := member.Key(); key != "input" && key != "previous_response_id" {
			out.put(escape(key).quoted(), ":", member.Raw(), ",")
		}
	}
	out.put(`"input":[`)
	for _, items := range earlier {
		gjson.ParseBytes(items).ForEach(func(_, item gjson.Result) bool {
			out.comma()
			out.put(item.Raw)
			return true
		})
	}
	switch input := request.Get("input"); {
	case input.IsString():
		out.comma()
		out.put(`{"type":"message","role":"user","content":`, input.Raw(), "}")
	case input.IsArray():
		for item := range input.Children() {
			out.comma()
			out.put(item.Raw())
		}
	case !input.IsNull():
		return nil, &FieldError{Field: "input", Reason: "a string or an array of items is required."}
	}
	return append(out, "]}"...), nil
}
