package day

import (
	"context"
	"embed"
	"encoding/json"
	"fmt"
	"hash/crc32"
	"os"
	"path/filepath"
)

//go:embed plan.go project.go record.go script.go
var recipe embed.FS

// Recording returns a seed's day from the tools folder, and records it first if the agents or the script have changed.
// It stays out of the repository, since the agents' prompts are their makers'.
func Recording(ctx context.Context, binary, tools string, seed uint64) (parts []Part, err error) {
	versions, err := os.ReadFile(filepath.Join(tools, "agents", "installed"))
	if err != nil {
		return nil, fmt.Errorf("%w; run proxy/wire/setup/test.sh", err)
	}
	digest := crc32.ChecksumIEEE(versions)
	files, _ := recipe.ReadDir(".") // what is embedded can be read
	for _, file := range files {
		text, _ := recipe.ReadFile(file.Name())
		digest = crc32.Update(digest, crc32.IEEETable, text)
	}
	path := filepath.Join(tools, "day", fmt.Sprintf("seed-%d-%08x.json", seed, digest))
	if text, err := os.ReadFile(path); err == nil && json.Unmarshal(text, &parts) == nil {
		return parts, nil
	}
	if parts, err = Record(ctx, binary, filepath.Join(tools, "agents", "bin"), seed); err != nil {
		return nil, err
	}
	text, err := json.Marshal(parts)
	if err == nil {
		err = os.MkdirAll(filepath.Dir(path), 0o700)
	}
	if err == nil {
		err = os.WriteFile(path, text, 0o600)
	}
	return parts, err
}
