package blocks

import (
	"time"

	"rekindle/cache/internal/boltfile"
)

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

// SpacesWhere lists the keys of some namespaces, given each and when it was last saved to.
func (s *Store) SpacesWhere(chosen func(ns Namespace, used time.Time) bool) (keys []uint64) {
	s.Report("look up", s.File.View(func(tx boltfile.Tx) error {
		spaces, err := allSpaces(tx)
		for key, sp := range spaces {
			if chosen(sp.namespace(), sp.Used) {
				keys = append(keys, key)
			}
		}
		return err
	}))
	return keys
}
