package profile

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"

	"github.com/cespare/xxhash/v2"
	"github.com/tidwall/gjson"

	"rekindle/backend/llamacpp/internal/digest"
	"rekindle/internal/portable"
)

// Path is where a path that the engine has given leads.
func (e Engine) Path(path string) string {
	if filepath.IsAbs(path) {
		return path
	}
	return filepath.Join(e.WorkDir, path)
}

var firstShard = regexp.MustCompile(`^(.*)-00001-of-(\d{5})\.gguf$`)

// filesDigest covers the model's shards and adapters. Those of an engine on another machine are left to the probe.
func (e Engine) filesDigest(ctx context.Context) string {
	paths := []string{e.Props.ModelPath}
	if m := firstShard.FindStringSubmatch(e.Props.ModelPath); m != nil {
		shards, _ := strconv.Atoi(m[2]) // five digits
		for i := 2; i <= shards; i++ {
			paths = append(paths, fmt.Sprintf("%s-%05d-of-%s.gguf", m[1], i, m[2]))
		}
	}
	var parts []string
	for _, adapter := range gjson.Parse(e.Adapters).Array() {
		paths, parts = append(paths, adapter.Get("path").Str), append(parts, adapter.Get("scale").Raw)
	}
	for _, path := range paths {
		parts = append(parts, e.fileDigest(ctx, e.Path(path)))
	}
	return digest.Of(parts...)
}

// fileDigest reads a file once, and again only when it has changed.
func (e Engine) fileDigest(ctx context.Context, path string) string {
	stamp := portable.FileVersion(path)
	if stamp == "" {
		return ""
	}
	// Ollama links a split model's blobs anew at each load, which counts as a change. Their names tell their content.
	if blob, _ := os.Readlink(path); strings.HasPrefix(filepath.Base(blob), "sha256-") {
		if info, err := os.Stat(path); err == nil {
			stamp = fmt.Sprint(blob, info.Size(), info.ModTime().UnixNano())
		}
	}
	notes := e.Store.History().Notes("llamacpp/file")
	version := digest.Of(stamp)
	if sum, ok := strings.CutPrefix(string(notes.Note(path)), version); ok {
		return sum
	}
	f, err := os.Open(path)
	if err != nil {
		return ""
	}
	defer f.Close()
	h, buffer := xxhash.New(), make([]byte, 1<<20)
	for n := int64(1); n > 0; {
		if n, err = io.CopyBuffer(h, io.LimitReader(f, 64<<20), buffer); err != nil || ctx.Err() != nil {
			return ""
		}
	}
	sum := strconv.FormatUint(h.Sum64(), 16)
	notes.SetNote(path, []byte(version+sum))
	return sum
}

// ProjectorDigest covers what turns an image into KV. Where that cannot be read, it is good for this run alone.
func (e Engine) ProjectorDigest(ctx context.Context, run string) string {
	if !e.Props.TakesMedia {
		return ""
	}
	path, given := e.Settings.Option("LLAMA_ARG_MMPROJ", "--mmproj", "-mm")
	paths := []string{e.Path(path)}
	if _, fromURL := e.Settings.Option("LLAMA_ARG_MMPROJ_URL", "--mmproj-url", "-mmu"); !given {
		paths = nil
		if e.Settings.Known && !fromURL { // it came with the model, from a hub
			paths, _ = filepath.Glob(filepath.Join(filepath.Dir(e.Path(e.Props.ModelPath)), "*mmproj*.gguf")) // no match is no path
		}
	}
	least, _ := e.Settings.Option("LLAMA_ARG_IMAGE_MIN_TOKENS", "--image-min-tokens")
	most, _ := e.Settings.Option("LLAMA_ARG_IMAGE_MAX_TOKENS", "--image-max-tokens")
	files := ""
	for _, path := range paths {
		files += cmp.Or(e.fileDigest(ctx, path), run)
	}
	return digest.Of(cmp.Or(files, run), least, most)
}
