package report

import (
	"encoding/csv"
	"encoding/xml"
	"errors"
	"image/png"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"rekindle/bench"
	"rekindle/bench/playback"
	"rekindle/bench/simulate"
	"rekindle/bench/sweep"
)

var method = Method{Machine: "some CPU", Engine: "engine 1.2", Model: "small", Trials: 4, Seed: 77, Workload: "test"}

func rank(t *testing.T, depths []sweep.Depth) *Sweep {
	t.Helper()
	profile, _ := sweep.ProfileNamed("")
	ranking, err := sweep.Rank(depths, sweep.Scoring{Profile: profile})
	if err != nil {
		t.Fatal(err)
	}
	return &Sweep{Ranking: ranking, Method: method}
}

func sweepOf(t *testing.T, quant string) *Sweep {
	rows := []sweep.Row{
		{Config: sweep.Config{Quant: quant, Ctx: 4096, KV: "k8v8", Regime: "r"}, Trials: 4, TPS: 61.125, TPSP95: 70, TTFT: 100, TTFTP95: 190, PPL: 9, RestartTTFT: 5},
		{Config: sweep.Config{Quant: "F16", Ctx: 4096, KV: "k16v16", Regime: "r"}, Trials: 4, TPS: 30, TPSP95: 31, TTFT: 120, TTFTP95: 125, PPL: 8},
		{Config: sweep.Config{Quant: "Q2", Ctx: 4096, KV: "k8v8", Regime: "r"}, Error: "out of memory"},
	}
	return rank(t, []sweep.Depth{{Tokens: 512, Rows: rows}, {Tokens: 2048, Rows: rows[1:]}})
}

func everyKind(t *testing.T) []Report {
	return []Report{
		&States{Method: method, Rows: []bench.Row{
			{Context: 1024, State: bench.Cold, Persist: true, Trials: 1, TTFT: bench.Spread{P50: 900}, PromptTokens: 1000},
			{Context: 1024, State: bench.Restart, Persist: true, Trials: 1, TTFT: bench.Spread{P50: 30}, PromptTokens: 1000, CachedTokens: 999, Identical: new(true)},
			{Context: 2048, State: bench.Cold, Persist: true, Reason: "too long"},
		}},
		&Sizing{Method: method, Policy: "lru", KVBytes: 1 << 10, Result: simulate.Result{Points: []simulate.Point{
			{Capacity: 1 << 20, Rates: map[string]float64{"lru": 0.25}, Optimum: new(0.5)}, {Capacity: simulate.Unlimited, Rates: map[string]float64{"lru": 0.75}},
		}}},
		sweepOf(t, "Q4_0"),
		&Traffic{Method: method, Result: playback.Result{Requests: 2, HitRate: new(0.5), States: map[string]playback.State{"cold": {Count: 2}}}},
	}
}

func render(t *testing.T, format Format, reports ...Report) string {
	t.Helper()
	var out strings.Builder
	if err := Write(&out, format, reports...); err != nil {
		t.Fatal(err)
	}
	return out.String()
}

func TestEveryFormatCarriesTheMethod(t *testing.T) {
	for _, r := range everyKind(t) {
		for _, format := range []Format{Text, JSON, CSV, "md", "html", "svg"} {
			if format == "svg" && r.kind() == "traffic" {
				continue
			}
			text := render(t, format, r)
			for _, want := range []string{"some CPU", "engine 1.2", "small", "trials", "77"} {
				if !strings.Contains(text, want) {
					t.Errorf("%s as %s lacks %q", r.kind(), format, want)
				}
			}
		}
	}
}

func TestTablesShowFiguresReasonsAndConclusions(t *testing.T) {
	text := strings.Join(strings.Fields(render(t, Text, everyKind(t)...)), " ")
	for _, want := range []string{
		"on 1K restart 1 30.0 - - 999/1000", "At 2K, too long", "Every restored reply equals",
		"25.0 50.0 1.0 GiB", "unlimited 75.0 - -",
		"Best: Q4_0 4096 k8v8 r, score 92", "score +15, TPS +31.1, TTFT -20.0 ms, PPL +1.00", "No score for Q2 4096 k8v8 r: out of memory", "2048 1 F16",
		"Token hit rate: 50.0%",
	} {
		if !strings.Contains(text, want) {
			t.Errorf("no %q in %s", want, text)
		}
	}
}

func TestSavedJSONGivesTheSamePageWithThreePlotsAndNothingToFetch(t *testing.T) {
	var loaded []Report
	for _, r := range everyKind(t) {
		path := filepath.Join(t.TempDir(), "r.JSON")
		if err := errors.Join(CheckPath(path, nil), Save(path, r)); err != nil {
			t.Fatal(err)
		}
		again, err := Load(path)
		if err != nil || CheckPath(path, []string{path}) == nil {
			t.Fatalf("%v, or an input may be replaced", err)
		}
		loaded = append(loaded, again)
	}
	page := render(t, "html", loaded...)
	if page != render(t, "html", everyKind(t)...) || strings.Count(page, "<svg") != 3 {
		t.Errorf("%d plots, or the pages differ", strings.Count(page, "<svg"))
	}
	for _, outside := range []string{"src=", "href=", "url(", "<script"} {
		if strings.Contains(page, outside) {
			t.Errorf("the page has %q", outside)
		}
	}
	if _, err := png.Decode(strings.NewReader(render(t, "png", loaded[0]))); err != nil {
		t.Error(err)
	}
}

func TestLabelsStayText(t *testing.T) {
	r := sweepOf(t, "=1+<script>|*\x1b[2J")
	lines, err := csv.NewReader(strings.NewReader(render(t, CSV, r))).ReadAll()
	if err != nil || lines[1][0] != "'=1+<script>|* [2J" {
		t.Errorf("CSV: %q, %v", lines, err)
	}
	if page := render(t, "html", r); strings.Contains(page, "<script") || !strings.Contains(page, "&lt;script&gt;") {
		t.Error("HTML holds the label as markup")
	}
	if text := render(t, "md", r); !strings.Contains(text, `| =1+\<script\>\|\* \[2J |`) {
		t.Errorf("Markdown: %s", text)
	}
	if strings.Contains(render(t, Text, r), "\x1b") {
		t.Error("the terminal gets the escape code")
	}
	for image := xml.NewDecoder(strings.NewReader(render(t, "svg", r))); err == nil; {
		_, err = image.Token()
	}
	if !errors.Is(err, io.EOF) {
		t.Errorf("SVG: %v", err)
	}
}

func TestASweepsCSVRanksTheSameAgain(t *testing.T) {
	r, path := sweepOf(t, "-Q4"), filepath.Join(t.TempDir(), "sweep.csv")
	if err := os.WriteFile(path, []byte(render(t, CSV, r)), 0o600); err != nil {
		t.Fatal(err)
	}
	depths, err := sweep.ReadCSV(path)
	if err != nil {
		t.Fatal(err)
	}
	if got, want := render(t, JSON, rank(t, depths)), render(t, JSON, r); got != want {
		t.Errorf("got %s\nwant %s", got, want)
	}
}

func TestCSVLeavesWhatWasNotMeasuredEmpty(t *testing.T) {
	text := render(t, CSV, &States{Rows: []bench.Row{
		{Context: 1024, State: bench.Cold, Trials: 1, TTFT: bench.Spread{P50: 2.5}, PromptTokens: 1000, CachedTokens: -1},
		{Context: 2048, State: bench.Cold, Reason: `does not fit: "a", b`},
	}})
	for _, want := range []string{"\n1024,cold,false,1,2.5,,,,1000,,,,,,,,,", "\n" + `2048,cold,false,0,,,,,,,,,,,,,"does not fit: ""a"", b",`} {
		if !strings.Contains(text, want) {
			t.Errorf("no %q in %s", want, text)
		}
	}
}

func TestTicksAreRoundNumbersWrittenShort(t *testing.T) {
	var labels []string
	for _, tick := range slices.Concat(logTicks(0.15, 1200), evenTicks(1.63, 2.9)) {
		labels = append(labels, tick.Label)
	}
	if got := strings.Join(labels, " "); got != "0.2 0.5 1 2 5 10 20 50 100 200 500 1,000 1.8 2 2.2 2.4 2.6 2.8" {
		t.Error(got)
	}
}
