package blocks

import "rekindle/cache/internal/boltfile"

// Spaces returns the stored namespaces by their keys.
func (s *Store) Spaces() (found map[uint64]Namespace, err error) {
	found = map[uint64]Namespace{}
	err = s.File.View(func(tx boltfile.Tx) error {
		spaces, err := allSpaces(tx)
		for key, sp := range spaces {
			found[key] = sp.namespace()
		}
		return err
	})
	return found, err
}
