package jsontree

import (
	"encoding/json"
	"reflect"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/tidwall/gjson"
)

func TestAppendPutsFieldsLastAndKeepsAllOtherBytes(t *testing.T) {
	for object, want := range map[string]string{
		`{}`:                           `{"a":1,"b":null}`,
		` { } `:                        ` { "a":1,"b":null}`,
		`{"a":0}`:                      `{"a":1,"b":null}`,
		`{"b":[0], "x": 1.0}`:          `{ "x": 1.0,"a":1,"b":null}`,
		`{"x":{"a":"\u0062"},"y":"a"}`: `{"x":{"a":"\u0062"},"y":"a","a":1,"b":null}`,
		`[{}]`:                         `[{}]`,
		"--form\r\n{}":                 "--form\r\n{}",
		``:                             ``,
	} {
		original := append(make([]byte, 0, 100), object...)
		if got := string(Append(original, Field{"a", 1}, Field{"b", nil})); got != want || string(original) != object {
			t.Errorf("%s gave %s, want %s; it is now %s", object, got, want, original)
		}
	}
}

var ambiguous = map[string]string{
	`{"a":1, "b":2, "a":3}`:                    `{"a":3,"b":2}`,
	`{"mod\u0065l":"x"}`:                       `{"model":"x"}`,
	`{"a":[{"r":1,"\u0072":"\u0062"},1.0,[]]}`: `{"a":[{"r":"\u0062"},1.0,[]]}`,
	`{"\u00e9" :1,"é":2,"":{},"":{ }}`:         `{"\u00e9" :2,"":{}}`,
	`{"\u00e9": {"a":"\n"}, "a": {"a":1}}`:     `{"\u00e9": {"a":"\n"}, "a": {"a":1}}`,
}

func TestARepeatedKeyKeepsItsFirstPlaceAndItsLastValue(t *testing.T) {
	for text, want := range ambiguous {
		v, err := NewScanner().Scan([]byte(text))
		if got, changed := v.Unambiguous(); err != nil || got != want || changed != (want != text) {
			t.Errorf("%s gave %s, %t and %v, want %s", text, got, changed, err, want)
		}
	}
}

func FuzzAnUnambiguousObjectMeansTheSameToEveryReader(f *testing.F) {
	for text := range ambiguous {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		var before, after map[string]any
		v, err := NewScanner().Scan([]byte(text))
		// Parsers differ over which keys are equal if those are not whole characters.
		if err != nil || json.Unmarshal([]byte(text), &before) != nil || !utf8.ValidString(text) || strings.Contains(strings.ToLower(text), `\ud`) {
			return
		}
		got, _ := v.Unambiguous()
		if json.Unmarshal([]byte(got), &after) != nil || !reflect.DeepEqual(before, after) {
			t.Fatalf("%s became %s", text, got)
		}
		if first := gjson.Get(got, "a").Value(); !reflect.DeepEqual(first, before["a"]) {
			t.Errorf("in %s, the first a is %v", got, first)
		}
	})
}
