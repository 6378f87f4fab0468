// Package digest makes the short hashes that name stored KV. They must never change.
package digest

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"
)

// Of hashes the parts so that no two lists run together.
func Of(parts ...string) string {
	h := sha256.New()
	for _, part := range parts {
		fmt.Fprintf(h, "%d:%s", len(part), part)
	}
	return hex.EncodeToString(h.Sum(nil)[:16])
}
