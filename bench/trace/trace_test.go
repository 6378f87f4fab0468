package trace

import (
	"bytes"
	"fmt"
	"io"
	"iter"
	"os"
	"path/filepath"
	"reflect"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"
	"github.com/tidwall/pretty"
	"golang.org/x/text/encoding/unicode"
)

const (
	first  = `{"timestamp": 1000, "input_length": 700, "output_length": 5, "hash_ids": [7, 8]}`
	second = `{"timestamp": 3500, "input_length": 1024, "output_length": 1, "hash_ids": [7, 9]}`
	clean  = first + "\n" + second + "\n"

	agent = `{"block_size": 4, "hash_id_scope": "local", "requests": [` +
		`{"t": 0, "in": 9, "out": 2, "hash_ids": [1, 2]}, {"t": 45.5, "in": 12, "out": 3, "hash_ids": [1, 2, 3]}]}` + "\n"
	qwen = `{"chat_id": 7, "parent_chat_id": -1, "timestamp": 1.5, "input_length": 20, "turn": 1, "hash_ids": [1, 2]}` + "\n" +
		`{"chat_id": 9, "parent_chat_id": 7, "timestamp": 32, "input_length": 48, "turn": 2, "hash_ids": [1, 3, 4]}` + "\n"
	table = "TIMESTAMP,ContextTokens,GeneratedTokens\n2024-01-01 10:00:00.5,400,10\n"
	chat  = `{"model": "m", "messages": [{"role": "user", "content": "hi"}], "temperature": 0}`
)

func readOne(src io.Reader, limit int) iter.Seq2[Request, error] {
	open := func(string) (io.ReadCloser, error) { return io.NopCloser(src), nil }
	return read("t.jsonl", &files{unread: []string{"t.jsonl"}, open: open}, limit)
}

func readAll(src io.Reader) (requests []Request, err error) {
	for req, err := range readOne(src, 0) {
		if err != nil {
			return nil, err
		}
		requests = append(requests, req)
	}
	return requests, nil
}

func mustRead(t *testing.T, text string) []Request {
	t.Helper()
	requests, err := readAll(strings.NewReader(text))
	if err != nil {
		t.Fatal(err)
	}
	return requests
}

func times(requests []Request) (at []float64) {
	for _, r := range requests {
		at = append(at, r.At.Seconds())
	}
	return at
}

func gzipped(text string) string {
	var packed bytes.Buffer
	w := gzip.NewWriter(&packed)
	_, _ = w.Write([]byte(text))
	w.Close()
	return packed.String()
}

func zstandard(text string) string {
	w, _ := zstd.NewWriter(nil)
	defer w.Close()
	return string(w.EncodeAll([]byte(text), nil))
}

func TestMooncakeLinesGiveTimesLengthsAndSharing(t *testing.T) {
	r := mustRead(t, clean)
	if !slices.Equal(times(r), []float64{0, 2.5}) || r[0].InputTokens != 700 || r[0].OutputTokens != 5 || r[0].BlockTokens != 512 {
		t.Fatalf("read %+v", r)
	}
	if r[0].Blocks[0] != r[1].Blocks[0] || r[0].Blocks[1] == r[1].Blocks[1] {
		t.Errorf("blocks %v and %v should share only the first", r[0].Blocks, r[1].Blocks)
	}
	if slices.Contains(r[1].Follows, r[0].Tip) {
		t.Error("requests that share only their first block are strangers")
	}
	r = mustRead(t, `{"input_length":1100,"hash_ids":[0,1,2]}{"input_length":1500,"hash_ids":[0,1,3]}`)
	if !slices.Contains(r[1].Follows, r[0].Tip) {
		t.Error("a request that repeats another's last whole block should follow it")
	}
}

func TestBailianLinesHaveSecondsSmallBlocksAndParents(t *testing.T) {
	r := mustRead(t, qwen)
	if !slices.Equal(times(r), []float64{0, 30.5}) || r[0].BlockTokens != 16 || !slices.Equal(r[1].Follows, []uint64{r[0].Tip}) {
		t.Errorf("read %+v", r)
	}
}

func TestTheFirstRecordWithSeveralIdsShowsTheBlockSize(t *testing.T) {
	for _, c := range []struct{ tokens, ids, want int }{{20, 2, 16}, {500, 32, 16}, {500, 31, 16}, {128, 2, 64}, {1100, 2, 512}, {5000, 5, 1024}} {
		line := fmt.Sprintf(`{"input_length":%d,"hash_ids":[%s1]}`, c.tokens, strings.Repeat("1,", c.ids-1))
		if r := mustRead(t, line+`{"input_length":9,"hash_ids":[1]}`); r[0].BlockTokens != c.want || r[1].BlockTokens != c.want {
			t.Errorf("%+v: blocks of %d and %d", c, r[0].BlockTokens, r[1].BlockTokens)
		}
	}
}

func TestAFolderIsOneTraceInTheOrderOfItsNames(t *testing.T) {
	for _, c := range []struct {
		files map[string]string
		times []float64
		fault string
	}{
		{files: map[string]string{"a.json": agent, "b.JSON.gz": gzipped(agent), "README.md": "{", "._a.json": "\x00"}, times: []float64{0, 30, 45.5, 75.5}},
		{files: map[string]string{"day2.jsonl": first, "day3.jsonl": "", "day10.jsonl": second}, times: []float64{0, 2.5}},
		{files: map[string]string{"a.jsonl": clean, "b.jsonl": clean}, fault: "b.jsonl: line 1: its time does not carry on from"},
		{files: map[string]string{"a.json": agent, "b.json": "\n{"}, times: []float64{0}, fault: "b.json: line 2: the record is cut short"},
		{files: map[string]string{"a.csv": table}, fault: "has no .json"},
	} {
		dir := t.TempDir()
		for name, text := range c.files {
			if err := os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600); err != nil {
				t.Fatal(err)
			}
		}
		var requests []Request
		fault := ""
		for req, err := range (File{Path: dir}).Requests() {
			if err != nil {
				fault = err.Error()
				break
			}
			requests = append(requests, req)
		}
		if !strings.Contains(fault, c.fault) || !slices.Equal(times(requests), c.times) {
			t.Errorf("%q: times %v, fault %q", c.files, times(requests), fault)
		}
	}
}

func TestIdsTooLargeForAFloatStayApart(t *testing.T) {
	r := mustRead(t, `{"input_length":1,"hash_ids":[18446744073709551614]}{"input_length":1,"hash_ids":[18446744073709551615]}`)
	if r[0].Blocks[0] == r[1].Blocks[0] {
		t.Error("two ids became one")
	}
}

func TestATraceAsPeopleSaveItReadsLikeTheCleanOne(t *testing.T) {
	utf16, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(clean)
	want := mustRead(t, clean)
	for name, text := range map[string]string{
		"BOM":              "\ufeff" + clean,
		"joined BOM files": "\ufeff" + first + "\n\ufeff" + second,
		"UTF-16":           utf16,
		"CRLF":             strings.ReplaceAll(clean, "\n", "\r\n"),
		"CR":               strings.ReplaceAll(clean, "\n", "\r"),
		"blank lines":      "\n \n" + first + "\n\n\t\n" + second + "\n\n",
		"title":            "Trace of 3 March {draft} v2\n\n" + clean,
		"comments":         "# exported\n" + first + "\n// {}\n" + second,
		"code fence":       "```json\n" + clean + "```",
		"array":            "[\n" + first + ",\n" + second + "\n]",
		"indented":         string(pretty.Pretty([]byte(first))) + string(pretty.Pretty([]byte(second))),
		"upper case":       strings.ToUpper(clean),
		"quoted numbers":   strings.NewReplacer("700", `"700"`, "1024", "1024.0", "[7, 8]", `["7", 8.0]`).Replace(clean),
		"n/a":              strings.Replace(clean, `"output_length": 1`, `"output_length": "n/a"`, 1),
		"dates":            strings.NewReplacer("1000", `"2030-01-01T00:00:01Z"`, "3500", `"2030-01-01T01:00:03.5+01:00"`).Replace(clean),
		"out of order":     second + "\n" + first,
		"gzip":             gzipped("\ufeff" + clean),
		"joined gzip":      gzipped(first+"\n") + gzipped(second),
		"zstd":             zstandard(clean),
	} {
		t.Run(name, func(t *testing.T) {
			got := mustRead(t, text)
			for i := range got {
				got[i].Line = i + 1
			}
			if !reflect.DeepEqual(got, want) {
				t.Errorf("got  %+v\nwant %+v", got, want)
			}
		})
	}
}

func TestBadTracesAreRefusedWithFileLineAndCause(t *testing.T) {
	after := func(line string) string { return first + "\r\n\r\n" + line + "\r\n" + second }
	for _, c := range []struct{ text, want string }{
		{"", "t.jsonl: holds no requests"},
		{after(`{"timestamp": 5, "input_len`), "t.jsonl: line 3: the record is cut short"},
		{after(`{"timestamp": 5,`), "line 3: the record is cut short"},
		{after(`{"timestamp": 5 "input_length": 1}`), "line 3: not valid JSON"},
		{after("oops"), "line 3: this is not a JSON object"},
		{first[1:] + "\n" + second, "line 1: this is not a JSON object"},
		{after(`{"a": 1}`), `line 3: no "hash_ids"`},
		{after(chat), "line 3: a record in the OpenAI format, in a trace in the Mooncake format"},
		{after(`{"input_length": 1, "hash_ids": [1]}`), `line 3: only some records have a "timestamp"`},
		{after(`{"timestamp": 1, "input_length": -1, "hash_ids": [1]}`), `line 3: "input_length" is -1`},
		{after(`{"timestamp": 1, "input_length": 1e99, "hash_ids": [1]}`), `line 3: "input_length" is 1e99`},
		{after(`{"timestamp": 1, "input_length": "1,024", "hash_ids": [1]}`), `line 3: "input_length" is "1,024"`},
		{after(`{"timestamp": 1, "input_length": "n/a", "hash_ids": [1]}`), `line 3: "input_length" is missing`},
		{after(`{"timestamp": 1, "input_length": 1, "Input_Length": 2, "hash_ids": [1]}`), "given twice"},
		{after(`{"timestamp": 1, "input_length": 128, "hash_ids": [1, 2]}`), `line 3: 2 hash ids do not fit 128 tokens in blocks of 512`},
		{after(`{"timestamp": 1, "input_length": 1, "hash_ids": [null]}`), "no block id"},
		{agent + `{"requests": [{"t": 0, "in": 0, "hash_ids": []}, {"t": 1}]}`, `line 2: request 2: "in" is missing`},
		{`{"url": "/v1/embeddings", "body": {"input": "x"}}`, "only chat and text completions"},
		{gzipped(clean)[:40], "the compressed data is cut short"},
		{table, "line 1: this is a CSV table"},
		{"Requests\r\n\r\n" + strings.NewReplacer(",", ";", "\n", "\r\n").Replace(strings.Repeat(table, 30)), "line 1: this is a CSV table"},
		{gzipped(strings.ReplaceAll(table, ",", "\t")), "this is a CSV table"},
		{"Well, this is prose.\nSo, too, is this.\n", "holds no requests"},
		{"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"},
		{"PAR1\x15\x00", "Parquet"},
		{"PK\x03\x04\x14\x00", "zip archive"},
		{"\x00\x01\x02", "not UTF-8 text"},
	} {
		if _, err := readAll(strings.NewReader(c.text)); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%q: got %v, want %q", c.text, err, c.want)
		}
	}
}

// endless repeats a text, and counts what is taken.
type endless struct {
	next  func() string
	rest  string
	taken int
}

func (e *endless) Read(p []byte) (int, error) {
	if e.rest == "" {
		e.rest = e.next()
	}
	n := copy(p, e.rest)
	e.rest, e.taken = e.rest[n:], e.taken+n
	return n, nil
}

func TestEndlessInputIsRefusedAfterABoundedRead(t *testing.T) {
	for _, c := range []struct {
		name, head, chunk, want string
		most                    int
	}{
		{"nesting", `{"a":`, strings.Repeat("[", 999), "nested over the limit", 1 << 17},
		{"blank space", first, strings.Repeat("\n", 999), "no record within 1 MiB", 2 << 20},
		{"a long string", `{"a":"`, strings.Repeat("x", 9999), "over the limit of 64 MiB", 65 << 20},
		{"gzip bomb", gzipped(`{"a":"`), gzipped(strings.Repeat("x", 1<<20)), "unpack it first", 1 << 17},
		{"zstd bomb of records", "", zstandard(strings.Repeat(first+strings.Repeat(" ", 9999), 100)), "unpack it first", 1 << 17},
	} {
		src := &endless{next: func() string { return c.chunk }, rest: c.head}
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		_, err := readAll(src)
		runtime.ReadMemStats(&after)
		allocated := after.TotalAlloc - before.TotalAlloc // garbage included, as a buffer grows to the limit of a record
		if err == nil || !strings.Contains(err.Error(), c.want) || src.taken > c.most || allocated > 512<<20 {
			t.Errorf("%s: got %v after %d bytes, with %d MiB allocated", c.name, err, src.taken, allocated>>20)
		}
	}
}

func TestMemoryDoesNotGrowWithTheTrace(t *testing.T) {
	for name, format := range map[string]string{
		"Mooncake": `{"timestamp":%[1]d,"input_length":1024,"hash_ids":[1,%[1]d]}`,
		"WEKA":     `{"requests":[{"t":100,"in":128,"hash_ids":[1,%d]}]}`,
	} {
		written, n := 0, 0
		var heap []uint64
		for _, err := range readOne(&endless{next: func() string { written++; return fmt.Sprintf(format, written) }}, 60_000) {
			if err != nil {
				t.Fatal(err)
			}
			if n++; n == 10_000 || n == 60_000 {
				var stats runtime.MemStats
				runtime.GC()
				runtime.ReadMemStats(&stats)
				heap = append(heap, stats.HeapAlloc)
			}
		}
		if heap[1] > heap[0]+512<<10 {
			t.Errorf("%s: the heap grew from %d to %d bytes", name, heap[0], heap[1])
		}
	}
}

func TestAgentConversationsStartThirtySecondsApartAndMergeByTime(t *testing.T) {
	r := mustRead(t, agent+agent)
	if !slices.Equal(times(r), []float64{0, 30, 45.5, 75.5}) {
		t.Fatalf("times %v", times(r))
	}
	if r[0].Blocks[0] == r[1].Blocks[0] || r[0].Blocks[1] != r[2].Blocks[1] {
		t.Error("local ids should hold within a line, and only there")
	}
	if r[2].Follows[0] != r[0].Tip || r[1].Follows[0] == r[0].Tip {
		t.Error("a turn should follow its own conversation only")
	}
	if r = mustRead(t, strings.ReplaceAll(agent+agent, "local", "global")); r[0].Blocks[0] != r[1].Blocks[0] {
		t.Error("global ids should hold across lines")
	}
}

func TestASubAgentIsAConversationOfItsOwn(t *testing.T) {
	r := mustRead(t, `{"requests": [{"t": 0, "in": 1, "hash_ids": []},
		{"t": 10, "type": "subagent", "requests": [{"t": 0, "in": 1, "hash_ids": []}, {"t": 2, "in": 1, "hash_ids": []}]}]}`)
	if !slices.Equal(times(r), []float64{0, 10, 12}) || r[0].Tip == r[1].Tip || r[1].Tip != r[2].Tip {
		t.Errorf("read %+v", r)
	}
}

func TestOpenAIRequestsKeepTheirBodiesAndShareByContent(t *testing.T) {
	long := strings.Repeat("word ", 200)
	turn := `{"model":"m","messages":[{"role":"user","content":"` + long + `"}],"temperature":0,"top_k":3}`
	r := mustRead(t, turn+"\n"+
		`{"custom_id":"2","url":"/v1/chat/completions","body":{"max_tokens":7,"messages":[{"content":"\u0077`+long[1:]+`","role":"user","id":9},{"role":"user","content":"more"}],"model":"m"}}`+"\n"+
		strings.Replace(turn, `"m"`, `"other"`, 1)+"\n"+`{"prompt":"once"}`)
	if string(r[0].Body) != turn || r[0].Timed || r[1].OutputTokens != 7 || r[1].Path != "/v1/chat/completions" || r[3].Path != "/v1/completions" {
		t.Fatalf("read %+v", r)
	}
	if !slices.Equal(r[0].Blocks[:3], r[1].Blocks[:3]) || !slices.Equal(r[1].Follows, []uint64{r[0].Tip}) {
		t.Error("the second turn should share the first's blocks and follow it, whatever the JSON spelling")
	}
	if r[2].Blocks[0] == r[0].Blocks[0] {
		t.Error("another model should share nothing")
	}
}

func FuzzRead(f *testing.F) {
	for _, seed := range []string{clean, agent, chat, qwen, table, `{"body":` + chat + `}`, gzipped(clean), zstandard(agent), "title\n[" + first + "]"} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		requests, err := readAll(bytes.NewReader(data))
		if err != nil && !strings.HasPrefix(err.Error(), "t.jsonl: ") {
			t.Fatalf("%v does not name the file", err)
		}
		var last time.Duration
		for _, r := range requests {
			if r.At < last || r.BlockTokens < 1 || r.InputTokens < 0 || (len(r.Blocks)-1)*r.BlockTokens >= r.InputTokens {
				t.Fatalf("read %+v", r)
			}
			last = r.At
		}
	})
}
