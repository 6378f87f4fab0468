package day

import (
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"

	"rekindle/bench"
)

const (
	projects     = 3
	projectFiles = 24
)

var nouns = []string{"order", "invoice", "route", "parcel", "account", "sensor", "shelf", "ledger", "member", "report"}

func sourceFile(n int) string { return fmt.Sprintf("%s_%d.py", nouns[n%len(nouns)], n) }

// writeProject makes a folder of small Python files, with instructions of its own for the agents.
func writeProject(dir string, random *rand.Rand) error {
	rules := "# " + filepath.Base(dir) + "\n\n" + bench.Text(random.Uint64(), 150) + "\n"
	files := map[string]string{"AGENTS.md": rules, "CLAUDE.md": rules}
	for n := range projectFiles {
		var code strings.Builder
		for range 2 + random.IntN(5) {
			thing, field := nouns[random.IntN(len(nouns))], nouns[random.IntN(len(nouns))]
			fmt.Fprintf(&code, "def %[1]ss_by_%[2]s(%[1]ss, limit=%[3]d):\n    \"\"\"%[4]s\"\"\"\n    return sorted(%[1]ss, key=lambda each: each.%[2]s)[:limit]\n\n\n",
				thing, field, random.IntN(100), bench.Text(random.Uint64(), 7)[1:])
		}
		files[sourceFile(n)] = code.String()
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	for name, text := range files {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600); err != nil {
			return err
		}
	}
	return nil
}
