package wire

import "testing"

func TestAListIsTakenApartAndItsRepliesAreJoined(t *testing.T) {
	l := NewList([]byte(`{"prompt": ["a", [1, 2]], "n": 2}`))
	if got := string(l.Body(1)); l.Len() != 2 || got != `{ "n": 2,"prompt":[[1,2]]}` {
		t.Errorf("%d prompts, and the second is %s", l.Len(), got)
	}
	for reply, want := range map[string]string{
		`{"choices":[{"index":0},{"index":1}],"id":"x"}`: `{"choices":[{"index":0},{"index":1},{"index":2},{"index":3}],"id":"x"}`,
		`[{"index":0},{"index":1}]`:                      `[{"index":0},{"index":1},{"index":2},{"index":3}]`,
		`{"content":"a"}`:                                `[{"content":"a"},{"content":"a"}]`,
	} {
		if got := string(l.Join([][]byte{[]byte(reply), []byte(reply)})); got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
	if got := string(l.Renumber([]byte(`{"choices":[{"index":1}],"id":"y"}`), 1, "x")); got != `{"choices":[{"index":3}],"id":"x"}` {
		t.Error(got)
	}
}

func TestOnlyAListOfWholePromptsCountsAsSeveral(t *testing.T) {
	for prompt, want := range map[string]int{`"a"`: 1, `[1,2,3]`: 1, `["a",2]`: 1, `["a"]`: 1, `["a",[1],{"prompt_string":"b"}]`: 3} {
		if r, err := Completions.Parse([]byte(`{"prompt":`+prompt+`}`), ""); err != nil || r.Prompts != want {
			t.Errorf("%s: %+v, %v", prompt, r, err)
		}
	}
}
