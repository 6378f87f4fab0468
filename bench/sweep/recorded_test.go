package sweep

import (
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"
)

const (
	header   = "quant,ctx,kv,regime,tps,ttft_ms,itl_ms,ppl,tps_pct\n"
	cleanCSV = header + "Q4,16384,k8v8,long,50.5,1194.8,20,1.125,100\nF16,8192,k16v16,default,25,900,40.25,,50\n"
)

func saved(t *testing.T, name, text string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), name)
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func TestACSVAsPeopleSaveItReadsLikeTheCleanOne(t *testing.T) {
	want := []Depth{{Rows: []Row{
		{Config: Config{"Q4", 16384, "k8v8", "long"}, TPS: 50.5, TTFT: 1194.8, ITL: 20, PPL: 1.125},
		{Config: Config{"F16", 8192, "k16v16", "default"}, TPS: 25, TTFT: 900, ITL: 40.25},
	}}}
	with := func(pairs ...string) string { return strings.NewReplacer(pairs...).Replace(cleanCSV) }
	utf16, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(with(",", "\t"))
	for name, text := range map[string]string{
		"clean":                      cleanCSV,
		"BOM and CRLF":               "\ufeff" + with("\n", "\r\n"),
		"UTF-16 with tabs":           utf16,
		"blank rows":                 with("\n", "\n\n,,,,,,,,\n"),
		"semicolons, decimal commas": "sep=;\n" + with(",", ";", ".", ","),
		"German thousands":           with("1194.8", "1.194,8", "16384", "16.384", ",", ";", ".", ","),
		"English thousands":          with("1194.8", `"1,194.8"`, "16384", `"16,384"`),
		"other headers":              with(header, "Quantization, CTX ,KV,Regime,TPS,TTFT (ms),ITL ms,Perplexity,TPS%\n"),
		"title and remark":           "Sweep of 5\" disks, quant and kv\n\n" + cleanCSV + "Measured in May\n",
		"header again":               with("F16", header+"F16"),
		"n/a":                        with(",,", ",N/A,"),
		"other counts":               with("16384", "16k", "8192", "8192.0"),
		"spaces":                     with(",", " , "),
		"the same row twice":         cleanCSV + cleanCSV,
	} {
		if got, err := ReadCSV(saved(t, "s.csv", text)); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("%s: %+v, %v", name, got, err)
		}
	}
}

func TestABadCSVIsRefusedWithFileLineAndCause(t *testing.T) {
	for text, want := range map[string]string{
		"":                                 `line 1: the header has no "quant" column`,
		"title\nquant,ctx,kv,tps,ttft_s\n": `line 2: the header has no "ttft_ms" column`,
		"quant,ctx,kv,tps,TPS,ttft_ms\n":   `line 1: two columns mean "tps"`,
		header:                             "there are no rows",
		"t\n\n" + header + "\na,1,k,r,fast,1,1,1,1": `line 5: tps: "fast" is not a positive number`,
		header + "a,1,k,r,-5,1,1,1,1":               `line 2: tps: "-5" is not`,
		header + "a,1,k,r,Inf,1,1,1,1":              `line 2: tps: "Inf" is not`,
		header + "a,1.5,k,r,1,1,1,1,1":              `line 2: ctx: "1.5" is not a whole number`,
		header + "a,1,k,r,50,5,1,1,1,1":             "line 2: 10 cells under a header of 9",
		header + "a,1,k,r,50,5,1,1":                 "line 2: 8 cells under a header of 9",
		header + "Total,,,,1,1,1,1,1":               "line 2: ctx is empty",
		header + "a,1,k,r,1,1,1,0.5,1":              "line 2: ppl: 0.5 is no perplexity",
		header + "\"a,1,k,r,1,1,1,1,1\n":            "line 2: extraneous or missing",
		header + "caf\xe9,1,k,r,1,1,1,1,1":          "line 2: this is not UTF-8",
		cleanCSV + "Q4,16k,k8v8,long,1,1,1,1,1":     "line 4: \"Q4 16384 k8v8 long\" is also on line 2",
		"quant;ctx;kv;tps;ttft_ms\na;1;k;50;1,194":  `line 2: ttft_ms: "1,194" is ambiguous`,
	} {
		if _, err := ReadCSV(saved(t, "s.csv", text)); err == nil || !strings.Contains(err.Error(), "s.csv: "+want) {
			t.Errorf("%q: got %v, want %q", text, err, want)
		}
	}
}

func TestAReplyThatEndedEarlyIsFlaggedAndKeepsItsScore(t *testing.T) {
	depths, err := parseCSV([]byte(header + "a,1,k,r,50,1000,20.1,2,\nb,1,k,r,40,1000,25.2,2,\nshort,1,k,r,5,500,300,2,\nnone,1,k,r,n/a,n/a,n/a,n/a,"))
	if err != nil {
		t.Fatal(err)
	}
	rows := ranked(t, balanced, depths[0].Rows...).Rows
	if short := rows[2]; *short.Score != 64 || len(short.Warnings) != 1 || !strings.Contains(short.Warnings[0], "about 3 tokens") {
		t.Errorf("%+v", short)
	}
	if rows[0].Warnings != nil || rows[1].Warnings != nil || rows[3].Score != nil || rows[3].Error == "" {
		t.Errorf("%+v", rows)
	}
}

func FuzzCSV(f *testing.F) {
	f.Add([]byte(cleanCSV))
	f.Add([]byte("t\nquant;ctx;kv;tps;ttft;tps_p95;depth\na;8k;k;1.194,5;2e3;n/a;1"))
	f.Fuzz(func(t *testing.T, text []byte) {
		depths, err := parseCSV(text)
		if err != nil {
			return
		}
		r, _ := Rank(depths, balanced)
		for _, row := range r.Rows {
			if row.scored() && (*row.Score < 0 || *row.Score > 100) {
				t.Fatalf("%+v", row)
			}
		}
	})
}
