package blocks

import "rekindle/cache/internal/boltfile"

// Key is the key that the chain's last block has, or would have.
func (c Chain) Key() (key uint64) {
	for _, st := range c.Sized().Steps(KindBlock) {
		key = st.Self.Key
	}
	return key
}

// TokensEndingAt returns those of the namespace's chain with this Key, or none.
func (s *Store) TokensEndingAt(ns Namespace, key uint64) (tokens []int32) {
	s.Report("look up", s.File.View(func(tx boltfile.Tx) (err error) {
		tokens, err = tokensUpTo(tx.Tree(bucketNodes), ns.Root().Key, key)
		return err
	}))
	return tokens
}
