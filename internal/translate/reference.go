package translate

import (
	"bytes"
	"errors"
	"strconv"
	"strings"

	"github.com/tidwall/gjson"

	"rekindle/internal/jsontree"
)

// An item's id holds that of its response, so that a reference to it needs no index: msg_rkABC_0 is the first item of resp_rkABC.

var itemPrefixes = [...]string{textBlock: "msg_", reasoningBlock: "rs_", callBlock: "fc_"}

const responsePrefix = "resp_"

func itemID(responseID string, b *block) string {
	return itemPrefixes[b.kind] + strings.TrimPrefix(responseID, responsePrefix) + "_" + strconv.Itoa(b.index)
}

// responseOf returns "" for an id that no translated response gave out.
func responseOf(itemID string) string {
	if pieces := strings.Split(itemID, "_"); len(pieces) == 3 && strings.HasPrefix(responsePrefix+pieces[1], ResponseIDPrefix) {
		return responsePrefix + pieces[1]
	}
	return ""
}

// isReference allows for the API's default: an item with an id and nothing else needs no type.
func isReference(item value) bool {
	kind := item.Get("type")
	return kind.Text() == "item_reference" || kind.IsNull() && item.Get("role") == nil && item.Get("id").IsString()
}

// ErrTooLarge means that a request outgrew its limit once its references were resolved.
var ErrTooLarge = errors.New("the request is too large with the items that it refers to")

// Resolve returns a Responses request with each item_reference replaced by its item, or nil if there was none to replace.
// find returns a translated response by its id, or nil. A reference that it cannot satisfy stays.
func Resolve(body []byte, limit int64, find func(responseID string) []byte) ([]byte, error) {
	if !bytes.Contains(body, []byte(strings.TrimPrefix(ResponseIDPrefix, "resp"))) {
		return nil, nil
	}
	scanner := jsontree.NewScanner()
	defer scanner.Release()
	request, err := scanner.Scan(body)
	if err != nil {
		return nil, err
	}
	var out []byte
	items, asked, done := map[string]string{}, map[string]bool{"": true}, 0
	for item := range request.Get("input").Children() {
		if !isReference(item) {
			continue
		}
		id := item.Get("id").Text()
		if response := responseOf(id); !asked[response] {
			asked[response] = true
			for _, kept := range gjson.GetBytes(find(response), "output").Array() {
				items[kept.Get("id").Str] = kept.Raw
			}
		}
		if kept, found := items[id]; found {
			at := len(body) - len(bytes.TrimLeft(body, " \t\r\n")) + item.OffsetIn(request.Raw())
			out, done = append(append(out, body[done:at]...), kept...), at+len(item.Raw())
		}
		if int64(len(out)) > limit {
			return nil, ErrTooLarge
		}
	}
	if out == nil {
		return nil, nil
	}
	return append(out, body[done:]...), nil
}
