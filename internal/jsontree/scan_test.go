package jsontree

import (
	"bytes"
	"encoding/json"
	"errors"
	"math/rand/v2"
	"reflect"
	"strings"
	"testing"
	"unicode/utf8"
)

// decoded gives a value as encoding/json does.
func decoded(v Value) any {
	switch {
	case v.IsObject():
		members := map[string]any{}
		for member := range v.Children() {
			members[member.Key()] = decoded(v.Get(member.Key()))
		}
		return members
	case v.IsArray():
		elements := []any{}
		for element := range v.Children() {
			elements = append(elements, decoded(element))
		}
		return elements
	case v.IsString():
		return v.Text()
	case v.IsNull():
		return nil
	case v.IsTrue(), v.Raw() == "false":
		return v.IsTrue()
	}
	return json.Number(v.Raw())
}

func checkScan(t *testing.T, s *Scanner, body []byte) (valid bool) {
	got, err := s.Scan(body)
	if errors.Is(err, ErrTooDeep) {
		return false
	}
	valid = json.Valid(body) && bytes.TrimSpace(body)[0] == '{'
	if valid != (err == nil) {
		t.Fatalf("%q: valid is %t, but the error is %v", body, valid, err)
	}
	if valid && utf8.Valid(body) { // encoding/json replaces other bytes
		var want any
		decoder := json.NewDecoder(bytes.NewReader(body))
		if decoder.UseNumber(); decoder.Decode(&want) != nil || !reflect.DeepEqual(decoded(got), want) {
			t.Fatalf("%q: got %#v, want %#v", body, decoded(got), want)
		}
	}
	return valid
}

const scanSample = ` {"a":[1,-0.5e+3,0E0,true,false,null,{},[]], "b\n" : {"a":"x","a":"é\u00e9\ud83d\ude00\ud83d\u0041\udc00 a line that is longer than two words\/\\\"\t"}}` + "\n"

func TestScannerAgreesWithTheStandardLibrary(t *testing.T) {
	random, s, valid := rand.New(rand.NewPCG(1, 1)), new(Scanner), 0
	const alphabet = "\"\\{}[],: \n\x00\x1f!#019-+.eEudD8\x7f\xa2\xdc"
	for range 50_000 {
		body := []byte(scanSample)
		for range random.IntN(3) {
			at := random.IntN(len(body) + 1)
			rest := body[min(at+random.IntN(3), len(body)):]
			body = append(append(body[:at:at], alphabet[random.IntN(len(alphabet))]), rest...)
		}
		if random.IntN(8) == 0 {
			body = body[:random.IntN(len(body))]
		}
		if checkScan(t, s, body) {
			valid++
		}
	}
	if valid < 10_000 || valid > 40_000 {
		t.Errorf("%d samples were valid", valid)
	}
}

func TestScannerReadsEveryByteAtEveryOffsetOfAString(t *testing.T) {
	s := new(Scanner)
	for _, lead := range []string{"", `\n`} {
		for offset := range 34 {
			for c := range 256 {
				for _, tail := range []int{0, 40} {
					checkScan(t, s, []byte(`{"k":"`+lead+strings.Repeat("x", offset)+string([]byte{byte(c)})+strings.Repeat("n", tail)+`"}`))
				}
			}
		}
	}
}

func TestScannerRefusesWhatIsOverItsLimits(t *testing.T) {
	nested := func(depth int) string {
		return `{"a":` + strings.Repeat("[", depth-1) + strings.Repeat("]", depth-1) + "}"
	}
	for body, want := range map[string]error{
		nested(MaxDepth): nil, nested(MaxDepth + 1): ErrTooDeep, `{"a":[` + strings.Repeat("0,", MaxValues) + "0]}": ErrTooMany,
	} {
		if _, err := new(Scanner).Scan([]byte(body)); !errors.Is(err, want) {
			t.Errorf("%d bytes: %v, want %v", len(body), err, want)
		}
	}
}

func FuzzScanner(f *testing.F) {
	f.Add([]byte(scanSample))
	f.Fuzz(func(t *testing.T, body []byte) { checkScan(t, new(Scanner), body) })
}
