package ollama

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/cespare/xxhash/v2"
)

// Ollama gives llama-server a split model as hard links in a new folder, which it removes once the model has loaded.
// That is just when rekindle reads the files to tell which model this is.
const shardFolderPrefix = ".ollama-split-"

// withLastingShards returns the command with each such folder replaced by one under dir, whose links lead to the same blobs.
func withLastingShards(command []string, dir string) (_ []string, err error) {
	command = slices.Clone(command)
	for i, arg := range command {
		if folder := filepath.Dir(arg); strings.HasPrefix(filepath.Base(folder), shardFolderPrefix) {
			if folder, err = linkShards(folder, dir); err != nil {
				return nil, err
			}
			command[i] = filepath.Join(folder, filepath.Base(arg))
		}
	}
	return command, nil
}

func linkShards(folder, dir string) (lasting string, err error) {
	blobDir, err := filepath.Abs(filepath.Dir(folder))
	if err != nil {
		return "", err
	}
	shards, err := os.ReadDir(folder)
	if err != nil {
		return "", err
	}
	blobs, err := os.ReadDir(blobDir)
	if err != nil {
		return "", err
	}
	var targets []string
	for _, shard := range shards {
		at := slices.IndexFunc(blobs, func(blob os.DirEntry) bool {
			return sameFile(filepath.Join(folder, shard.Name()), filepath.Join(blobDir, blob.Name()))
		})
		if at < 0 {
			return "", fmt.Errorf("%s is none of Ollama's blobs", shard.Name())
		}
		targets = append(targets, filepath.Join(blobDir, blobs[at].Name()))
	}
	lasting = filepath.Join(dir, "ollama-shards", fmt.Sprintf("%016x", xxhash.Sum64String(strings.Join(targets, "\x00"))))
	if err := os.MkdirAll(lasting, 0o700); err != nil {
		return "", err
	}
	for i, shard := range shards {
		if err := os.Symlink(targets[i], filepath.Join(lasting, shard.Name())); err != nil && !errors.Is(err, os.ErrExist) {
			return "", err
		}
	}
	return lasting, nil
}

func sameFile(a, b string) bool {
	one, err := os.Stat(a)
	other, otherErr := os.Stat(b)
	return err == nil && otherErr == nil && os.SameFile(one, other)
}
