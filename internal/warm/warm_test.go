package warm

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/tidwall/gjson"
	"golang.org/x/text/encoding/unicode"
)

func read(t *testing.T, name, content string) (string, error) {
	path := filepath.Join(t.TempDir(), name)
	if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
	prompt, err := ReadPrompt(path, 1<<10)
	return string(prompt), err
}

func TestAFileReadsTheSameHoweverItWasSaved(t *testing.T) {
	const text = "{{char}} is <kind> & says \"ça\".\nNo more.\n"
	for _, clean := range []string{text, "{\n" + `"messages": [{"role": "system", "content": "{{char}} is <kind> & says \"ça\".\nNo more.\n"}]}`} {
		utf16, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(clean)
		for _, saved := range []string{clean, "\uFEFF" + clean, strings.ReplaceAll(clean, "\n", "\r\n"), utf16} {
			if got, err := read(t, "prompt", saved); err != nil || gjson.Get(got, "messages.0.content").Str != text {
				t.Errorf("%q gave %s, %v", saved, got, err)
			}
		}
	}
}

func TestWhatIsNoPromptIsRefusedWithItsCause(t *testing.T) {
	for _, c := range []struct{ name, content, want string }{
		{"a.txt", " \r\n", "empty"},
		{"a.pdf", "%PDF\x00\x01", "not text"},
		{"a.txt", "caf\xe9", "UTF-8"},
		{"a.txt", "{\n\"messages\": [\n}", "line 3"},
		{"a.JSON", "messages:", "not valid JSON"},
		{"a.txt", `[{"role": "user"}]`, "no request"},
		{"a.json", "null", "no request"},
		{"a.txt", strings.Repeat("x", 2000), "1.0 KiB"},
	} {
		if _, err := read(t, c.name, c.content); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%.20q gave %v, want %q", c.content, err, c.want)
		}
	}
}
