package profile

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/cespare/xxhash/v2"
	"github.com/tidwall/gjson"

	"rekindle/backend/llamacpp/internal/digest"
	"rekindle/backend/llamacpp/internal/gguf"
	"rekindle/internal/portable"
)

// Path is where a path that the engine has given leads.
func (e Engine) Path(path string) string {
	if filepath.IsAbs(path) {
		return path
	}
	return filepath.Join(e.Process.Dir, path)
}

var firstShard = regexp.MustCompile(`^(.*)-00001-of-(\d{5})\.gguf$`)

func (e Engine) shards() []string {
	paths := []string{e.Props.ModelPath}
	if m := firstShard.FindStringSubmatch(e.Props.ModelPath); m != nil {
		shards, _ := strconv.Atoi(m[2]) // five digits
		for i := 2; i <= shards; i++ {
			paths = append(paths, fmt.Sprintf("%s-%05d-of-%s.gguf", m[1], i, m[2]))
		}
	}
	return paths
}

// filesDigest covers the model's shards and adapters. Those of an engine on another machine are left to the probe.
func (e Engine) filesDigest(ctx context.Context) string {
	paths := e.shards()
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

// loadedDigest is the digest of a file that the engine has named. It also fails if the engine may hold other bytes.
func (e Engine) loadedDigest(ctx context.Context, path string) (string, error) {
	path = e.Process.Path(path)
	sum := e.fileDigest(ctx, path)
	switch {
	case sum == "":
		return "", fmt.Errorf("%.200q cannot be read from here", filepath.Base(path))
	case changedSince(path, e.Process.StartTime()):
		return sum, fmt.Errorf("%.200q has changed since the engine started", filepath.Base(path))
	}
	return sum, nil
}

// The name of an Ollama blob tells its content, and so does a commit in the Hugging Face cache. The
// first is linked anew at each load, and the engine itself downloads the second after it has started.
var (
	ollamaBlob  = regexp.MustCompile(`/sha256-[0-9a-f]{64}$`)
	hubSnapshot = regexp.MustCompile(`/snapshots/[0-9a-f]{40}/`)
)

// changedSince reports whether a file, or a link on the way to it, is newer than a time.
func changedSince(path string, since time.Time) bool {
	if hubSnapshot.MatchString(filepath.ToSlash(path)) {
		return false
	}
	for at := path; at != filepath.Dir(at) && !containerRoot.MatchString(at); at = filepath.Dir(at) {
		if _, err := os.Readlink(at); err == nil && portable.Changed(at).After(since) {
			return true
		}
	}
	target, err := filepath.EvalSymlinks(path)
	if err != nil || strings.HasPrefix(path, "/proc/") { // a container's links do not lead anywhere from here
		target = path
	}
	return !ollamaBlob.MatchString(filepath.ToSlash(target)) && portable.Changed(target).After(since)
}

var containerRoot = regexp.MustCompile(`^/proc/\d+/root$`)

// facts reads the heads of the model's files, once for each digest of them.
func (e Engine) facts(weights string) (facts gguf.Facts, err error) {
	notes := e.Store.History().Notes("llamacpp/gguf")
	if json.Unmarshal(notes.Note(weights), &facts) == nil {
		return facts, nil
	}
	var shards []*io.SectionReader
	for _, path := range e.shards() {
		f, err := os.Open(e.Process.Path(path))
		if err != nil {
			return facts, err
		}
		defer f.Close()
		size, _ := f.Seek(0, io.SeekEnd) // with 0, reading fails
		shards = append(shards, io.NewSectionReader(f, 0, size))
	}
	if facts, err = gguf.Read(shards...); err == nil {
		note, _ := json.Marshal(facts) // plain data
		notes.SetNote(weights, note)
	}
	return facts, err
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
