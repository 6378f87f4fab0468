package record

import (
	"bytes"
	"encoding/json"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"
	"pgregory.net/rapid"

	"rekindle/cache"
	"rekindle/proxy/stats"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func prompt(tokens int, messages ...string) *stats.Request {
	cutter := cache.NewPrefixHasher("model")
	for _, message := range messages {
		cutter.Text(message)
		cutter.EndPart()
	}
	return &stats.Request{Outcome: stats.OK, Time: time.Now(), Hashes: cutter.Hashes(), PromptTokens: tokens, CompletionTokens: 9}
}

func open(dir string) (*Recorder, error) {
	return Open(filepath.Join(dir, "trace.jsonl"), filepath.Join(dir, "salt"), slog.New(slog.DiscardHandler))
}

// session is one run of a proxy. It returns the whole trace.
func session(t *testing.T, dir string, requests ...*stats.Request) (lines []line) {
	t.Helper()
	r, err := open(dir)
	if err != nil {
		t.Fatal(err)
	}
	for _, req := range requests {
		r.Observe(req)
	}
	if err := r.Close(); err != nil {
		t.Fatal(err)
	}
	r.Observe(requests[0]) // a straggler is dropped
	text, _ := os.ReadFile(filepath.Join(dir, "trace.jsonl"))
	for text := range bytes.Lines(text) {
		var l line
		if err := json.Unmarshal(text, &l); err != nil {
			t.Fatalf("%q: %v", text, err)
		}
		lines = append(lines, l)
	}
	return lines
}

func shared(a, b []uint64) (n int) {
	for n < min(len(a), len(b)) && a[n] == b[n] {
		n++
	}
	return n
}

var prose, digits = strings.Repeat("plain words ", 2000), strings.Repeat("0123456789", 600)

func TestANextTurnKeepsItsIdsAcrossARestartThoughItsTokensAreDenser(t *testing.T) {
	dir := t.TempDir()
	session(t, dir, prompt(4200, prose))
	lines := session(t, dir, prompt(10200, prose, digits))
	if len(lines) != 2 || len(lines[0].HashIDs) != 9 || len(lines[1].HashIDs) != 20 || lines[1].InputLength != 10200 || lines[1].OutputLength != 9 {
		t.Fatalf("recorded %+v", lines)
	}
	if n := shared(lines[0].HashIDs, lines[1].HashIDs); n != 8 {
		t.Errorf("the turns share %d blocks, want the first's 8 whole ones", n)
	}
}

func TestTheClockGoesOnThroughDowntime(t *testing.T) {
	dir := t.TempDir()
	session(t, dir, prompt(10, "a"))
	anHourAgo := time.Now().Add(-time.Hour)
	if err := os.Chtimes(filepath.Join(dir, "trace.jsonl"), anHourAgo, anHourAgo); err != nil {
		t.Fatal(err)
	}
	lines := session(t, dir, prompt(10, "a"))
	if gap := time.Duration(lines[1].Timestamp) * time.Millisecond; lines[0].Timestamp != 0 || (gap-time.Hour).Abs() > time.Minute {
		t.Errorf("recorded %+v", lines)
	}
}

func TestAnotherSaltGivesOtherIds(t *testing.T) {
	a, b := session(t, t.TempDir(), prompt(4200, prose)), session(t, t.TempDir(), prompt(4200, prose))
	if slices.ContainsFunc(a[0].HashIDs, func(id uint64) bool { return slices.Contains(b[0].HashIDs, id) }) {
		t.Error("ids can be computed without the salt")
	}
}

func TestALineThatACrashCutShortIsDropped(t *testing.T) {
	const whole = `{"timestamp":0,"input_length":1,"output_length":1,"hash_ids":[1]}`
	for _, text := range []string{whole + "\n" + whole[:30], whole + "\n{", whole} {
		dir := t.TempDir()
		_ = os.WriteFile(filepath.Join(dir, "trace.jsonl"), []byte(text), 0o600)
		if lines := session(t, dir, prompt(10, "a")); len(lines) != 2 {
			t.Errorf("after %q: %+v", text, lines)
		}
	}
}

func TestAFileThatIsNoTraceIsLeftAlone(t *testing.T) {
	for _, text := range []string{"listen = 1\n", "notes", `{"timestamp":1}`} {
		dir := t.TempDir()
		path := filepath.Join(dir, "trace.jsonl")
		_ = os.WriteFile(path, []byte(text), 0o600)
		_, err := open(dir)
		if after, _ := os.ReadFile(path); err == nil || !strings.Contains(err.Error(), "name a new file") || string(after) != text {
			t.Errorf("%q: got %v, and left %q", text, err, after)
		}
	}
}

func TestPromptsShareAboutAsManyBlocksAsTokensAndNeverMore(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		n := newNamer([]byte("salt"))
		density, common := rapid.IntRange(2, 6).Draw(t, "bytes a token"), rapid.IntRange(1, 4000).Draw(t, "shared tokens")
		var ids [2][]uint64
		for i := range ids {
			own := rapid.IntRange(1, 3000).Draw(t, "own tokens")
			req := prompt(common+own, prose[:common*density], strings.Repeat("ab"[i:i+1], own*density))
			ids[i] = n.name(req.Hashes, req.PromptTokens)
			if len(ids[i]) != (common+own+blockTokens-1)/blockTokens || slices.Max(ids[i]) >= 1<<53 {
				t.Fatalf("%d tokens got the ids %v", common+own, ids[i])
			}
		}
		if got := shared(ids[0], ids[1]); got != common/blockTokens {
			t.Fatalf("%d shared tokens gave %d shared blocks", common, got)
		}
	})
}

func TestARefusedRequestIsLeftOutAndAnInMemoryOneSharesNothing(t *testing.T) {
	refused, private := prompt(600, prose), prompt(600, prose)
	refused.Outcome, private.NoStore = "", true
	lines := session(t, t.TempDir(), prompt(600, prose), refused, private)
	if len(lines) != 2 || len(lines[1].HashIDs) != 2 || shared(lines[0].HashIDs, lines[1].HashIDs) != 0 {
		t.Errorf("recorded %+v", lines)
	}
}
