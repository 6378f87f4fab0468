package sweep

import (
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"rekindle/internal/portable"
)

// measurement is all that is known of one configuration.
type measurement struct {
	Engine string               `json:"engine,omitempty"` // its version
	Depths map[int]*depthTrials `json:"depths"`
	Rounds int                  `json:"rounds"` // the last rerun that it took part in
	Error  string               `json:"error,omitempty"`

	PPL      float64 `json:"ppl,omitempty"`
	PPLError string  `json:"ppl_error,omitempty"`
}

type depthTrials struct {
	Cold     []trial   `json:"cold"`
	Rejected int       `json:"rejected,omitempty"`
	Prefix   []float64 `json:"prefix_ms"`
	Restart  []float64 `json:"restart_ms"`
	KVBytes  float64   `json:"kv_bytes_per_token"`
	Error    string    `json:"error,omitempty"`
	Warnings []string  `json:"warnings,omitempty"`
}

// journal keeps measurements on disk, each under a key for all that it depends on.
type journal struct {
	path         string
	Measurements map[string]*measurement `json:"measurements"`
	Perplexities map[string]float64      `json:"perplexities"`
}

func openJournal(path string, fresh bool) (*journal, error) {
	j := &journal{path, map[string]*measurement{}, map[string]float64{}}
	text, err := os.ReadFile(path)
	if fresh || errors.Is(err, fs.ErrNotExist) {
		return j, j.save() // a folder that cannot be written is found now, not after the first configuration
	}
	if err == nil {
		err = json.Unmarshal(text, j)
	}
	if err == nil && (j.Measurements == nil || j.Perplexities == nil) {
		err = errors.New("it holds no measurements")
	}
	if err != nil {
		return nil, fmt.Errorf("cannot resume from %s: %w; start again with --fresh", path, err)
	}
	return j, nil
}

// save replaces the file whole, so an interruption leaves the old or the new one.
func (j *journal) save() error {
	text, err := json.Marshal(j)
	if err != nil {
		return err
	}
	return portable.ReplaceFile(j.path, text)
}

func keyOf(parts ...any) string {
	sum := sha256.Sum256(fmt.Appendf(nil, "%#v", parts))
	return hex.EncodeToString(sum[:12])
}

// stamp changes when a file, or a file in a folder, does.
func stamp(path string) string {
	entries, _ := filepath.Glob(filepath.Join(path, "*")) // none in a plain file
	var text string
	for _, name := range append(entries, path) {
		if info, err := os.Stat(name); err == nil && !info.IsDir() {
			text += fmt.Sprint(info.Size(), info.ModTime().UnixNano(), ";")
		}
	}
	return text
}
