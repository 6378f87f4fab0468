package table

import (
	"encoding/xml"
	"os"
	"path/filepath"
	"slices"
	"testing"
)

func TestARatioIsTheMedianOfTheRoundsAndNotOfTheMedians(t *testing.T) {
	row := Row{What: "Restart", Beside: "a file", Unit: "ms", Ours: []float64{10, 200, 30}, Theirs: []float64{20, 100, 10}}
	if got, want := row.String(), "| Restart | 30.0 ms (10.0–200) | a file | 20.0 ms (10.0–100) | 2.00 (0.50–3.00) |\n"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestEachRowIsSavedAtOnceUnderOneHeading(t *testing.T) {
	path := filepath.Join(t.TempDir(), "table.md")
	t.Setenv(fileVariable, path)
	want := heading
	for range 2 {
		Add(t, Row{What: "Read", Beside: "a file", Unit: "GB/s", Ours: []float64{1}, Theirs: []float64{4}})
		want += "| Read | 1.00 GB/s | a file | 4.00 GB/s | 0.25 |\n"
		if got, err := os.ReadFile(path); string(got) != want {
			t.Fatalf("got %q (%v), want %q", got, err, want)
		}
	}
}

func TestAChartsBarsAreInProportionToTheMedians(t *testing.T) {
	var got struct {
		Bars []struct {
			Width string `xml:"width,attr"`
		} `xml:"rect"`
		Texts []string `xml:"text"`
	}
	chart := Chart("Wait", []Bars{{Title: "<a> & b", Names: []string{"ours", "theirs"}, Seconds: [][]float64{{9, 1, 2}, {8}}}})
	if err := xml.Unmarshal([]byte(chart), &got); err != nil {
		t.Fatal(err)
	}
	if len(got.Bars) != 3 || got.Bars[1].Width != "55" || got.Bars[2].Width != "220" {
		t.Errorf("got %v, want the background, a quarter of a bar and a whole one", got.Bars)
	}
	if want := []string{"Wait", "<a> & b", "ours", "2.00 s", "theirs", "8.00 s"}; !slices.Equal(got.Texts, want) {
		t.Errorf("got %q, want %q", got.Texts, want)
	}
}
