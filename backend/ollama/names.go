package ollama

import (
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/tidwall/gjson"
)

// modelName returns what `ollama list` calls the model that has this file, or "". Ollama tells llama-server only the file.
// Models that were made from one another share their file, and so their runner: the oldest gives its name.
func modelName(file string) (name string) {
	blobs := filepath.Dir(file)
	if filepath.Base(blobs) != "blobs" { // the shards of a split model are hard links in a folder below
		blobs = filepath.Dir(blobs)
	}
	isWeights := func(path string) bool { return sameFile(path, file) }
	var oldest time.Time
	for _, folder := range []string{"manifests-v2", "manifests"} {
		root := filepath.Join(filepath.Dir(blobs), folder)
		manifests, _ := fs.Glob(os.DirFS(root), "*/*/*/*") // the pattern is valid
		for _, manifest := range manifests {
			path := filepath.Join(root, manifest)
			info, err := os.Lstat(path)
			if err == nil && (name == "" || info.ModTime().Before(oldest)) && slices.ContainsFunc(layersOf(path, blobs), isWeights) {
				name, oldest = shortName(manifest), info.ModTime()
			}
		}
	}
	return name
}

// layersOf lists a manifest's files. A manifest may be a list of others, one for each runner, which are inline or blobs.
func layersOf(manifest, blobs string) (paths []string) {
	read := func(path string) gjson.Result {
		text, _ := os.ReadFile(path) // what cannot be read has no layers
		return gjson.ParseBytes(text)
	}
	blob := func(entry gjson.Result) string {
		return filepath.Join(blobs, strings.Replace(entry.Get("digest").Str, ":", "-", 1))
	}
	all := []gjson.Result{read(manifest)}
	for _, child := range all[0].Get("manifests").Array() {
		all = append(all, child, read(blob(child)))
	}
	for _, m := range all {
		for _, layer := range m.Get("layers").Array() {
			paths = append(paths, blob(layer))
		}
	}
	return paths
}

// shortName turns a manifest's path, HOST/NAMESPACE/MODEL/TAG, into the name without Ollama's default host and namespace.
func shortName(path string) string {
	parts := strings.Split(path, "/")
	name := parts[2] + ":" + parts[3]
	switch {
	case parts[0] != "ollama.com" && parts[0] != "registry.ollama.ai":
		return strings.ReplaceAll(parts[0], "%3A", ":") + "/" + parts[1] + "/" + name
	case parts[1] != "library":
		return parts[1] + "/" + name
	}
	return name
}
