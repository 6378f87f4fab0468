package blocks

import "strings"

// TurnsSuffix ends the variant under which a conversation's passing snapshots are stored, apart from the lasting ones.
const TurnsSuffix = "+turns"

// ForTurns returns the namespace of the passing snapshots that stand on n's blocks.
func (n Namespace) ForTurns() Namespace {
	plain, variant := n.SplitVariant()
	plain.Salt += VariantMark + variant + TurnsSuffix
	return plain
}

// WithoutTurns is the inverse of ForTurns, and leaves any other namespace as it is.
func (n Namespace) WithoutTurns() Namespace {
	return n.WithVariant(strings.TrimSuffix(n.Variant(), TurnsSuffix))
}

// WithTurns returns c in both namespaces where its snapshots may be, its own first.
func (c Chain) WithTurns() []Chain {
	return []Chain{c, {c.Namespace.ForTurns(), c.BlockTokens, c.Tokens}}
}

// First cuts the chain to n tokens.
func (c Chain) First(n int) Chain {
	c.Tokens = c.Tokens[:n]
	return c
}

// SnapshotKey is the key of the snapshot at the end of c.
func (c Chain) SnapshotKey() uint64 {
	at, whole := c.Namespace.Root(), len(c.Tokens)-len(c.Tokens)%c.BlockTokens
	for _, st := range c.First(whole).Steps(KindPath) {
		at = st.Self
	}
	return at.Child(KindSnapshot, c.Tokens[whole:]).Key
}
