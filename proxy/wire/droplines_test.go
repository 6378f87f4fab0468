package wire_test

import (
	"encoding/json"
	"testing"

	"github.com/tidwall/gjson"

	"rekindle/proxy/wire"
)

func TestDropLinesTakesALabelAndItsValueAndNoInstruction(t *testing.T) {
	s := wire.Stabilisers{DropLines: []string{"Current time:", "Today", "Directory:", "Location:", "Session", "Date", "当前时间："}}
	for line, want := range map[string]string{
		"Current time: 07:20:01":                                      "",
		"Current time: Monday, 3 March 2025 at 7:20 p.m. (UTC+1).":    "",
		"Current time: 2025-03-03T07:20:01.123Z":                      "",
		"Current time:":                                               "",
		"Today's date is 2025-03-03":                                  "",
		"Directory: /home/me/.config/my_app/":                         "",
		"Date: March 3rd, 2025, 7:20pm (Europe/Paris)":                "",
		"Date: Fri, 01 Jan 2027 11:16:50 +0000":                       "",
		"Date: 2025年3月3日 7时20分":                                       "",
		`Directory: C:\src\app`:                                       "",
		"Date: May 3 Answer in French":                                "Answer in French",
		"Current time: 07:20 /no_think":                               "/no_think",
		"Location: Paris /no_think":                                   "Location: Paris /no_think",
		"Current time: 07:20, 3 sentences at most":                    "3 sentences at most",
		"Current time: 07:20 100-word answers":                        "100-word answers",
		"Current time: 07:20, yes/no answers only":                    "yes/no answers only",
		"Current time: 07:20 Python3 only":                            "Python3 only",
		"Current time: 07:20, may contain spoilers":                   "may contain spoilers",
		"Location: Paris never swear":                                 "Location: Paris never swear",
		"Dates must be ISO":                                           "Dates must be ISO",
		"Today be brief.":                                             "Today be brief.",
		"Location: New York":                                          "",
		"Session id: 6f1c-aa":                                         "",
		"Current time: 07:20:01. You are a pirate.":                   "You are a pirate.",
		"Current time: 07:20:01.You are a pirate.":                    "You are a pirate.",
		"Current time: 07:20 NEVER lie":                               "NEVER lie",
		"Current time: 07:20, and the answer is in French":            "and the answer is in French",
		"Current time: 07:20. 3 rules follow.":                        "3 rules follow.",
		"Current time: 07:20 (UTC) | <rules>Be brief</rules>":         "<rules>Be brief</rules>",
		"Today is Monday. Current time: 7 am. Be \"brief\" 😀":         "Be \"brief\" 😀",
		"Location: Zürich, so quote prices in francs":                 "so quote prices in francs",
		`Directory: C:\src\app. Run the tests.`:                       "Run the tests.",
		"当前时间：2025年3月3日 07:20。请用中文回答。":                                "请用中文回答。",
		"当前时间：未知所以请先询问用户":                                             "当前时间：未知所以请先询问用户",
		"Today you must answer in at most 3 lines":                    "Today you must answer in at most 3 lines",
		"Current time: unknown so always ask the user before you act": "Current time: unknown so always ask the user before you act",
	} {
		if want != "" {
			want += "\n"
		}
		body, _ := json.Marshal(map[string]string{"system": "a\n" + line + "\nb"})
		if got := gjson.GetBytes(s.Apply(wire.Messages.Path, body), "system").Str; got != "a\n"+want+"b" {
			t.Errorf("%q became %q, want %q", line, got, want)
		}
	}
}

func TestWhatDropLinesKeepsIsSpelledAsItWas(t *testing.T) {
	got := wire.Stabilisers{DropLines: []string{"😀 é:"}}.Apply(wire.Completions.Path, []byte(`{"prompt":"\ud83d\ude00 \u00e9:\t1\/2. \u0042e brief\n😀 é: 2"}`))
	if want := `{"prompt":"\u0042e brief\n😀 é: 2"}`; string(got) != want {
		t.Errorf("got %s, want %s", got, want)
	}
}
