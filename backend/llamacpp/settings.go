package llamacpp

import (
	"cmp"
	"context"
	"path/filepath"
)

// projectorDigest covers what turns an image into KV. Where that cannot be read, it is good for this start of the engine alone.
func (r *run) projectorDigest(ctx context.Context) string {
	if !r.props.takesMedia {
		return ""
	}
	path, given := r.settings.Option("LLAMA_ARG_MMPROJ", "--mmproj", "-mm")
	paths := []string{r.enginePath(path)}
	if _, fromURL := r.settings.Option("LLAMA_ARG_MMPROJ_URL", "--mmproj-url", "-mmu"); !given {
		paths = nil
		if r.settings.Known && !fromURL { // it came with the model, from a hub
			paths, _ = filepath.Glob(filepath.Join(filepath.Dir(r.enginePath(r.props.modelPath)), "*mmproj*.gguf")) // no match is no path
		}
	}
	least, _ := r.settings.Option("LLAMA_ARG_IMAGE_MIN_TOKENS", "--image-min-tokens")
	most, _ := r.settings.Option("LLAMA_ARG_IMAGE_MAX_TOKENS", "--image-max-tokens")
	files := ""
	for _, path := range paths {
		files += cmp.Or(r.fileDigest(ctx, path), r.profile.Run)
	}
	return digest(cmp.Or(files, r.profile.Run), least, most)
}
