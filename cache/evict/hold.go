package evict

// Hold keeps a block, and so all before it, from being a victim, idle or removed, until
// as many calls of Release. To the index a hold is a child that takes no room.
func (x *Index) Hold(key uint64) {
	n := x.nodes[key]
	if n == nil {
		return
	}
	x.addChild(n)
}

// Release undoes one Hold.
func (x *Index) Release(key uint64) {
	n := x.nodes[key]
	if n == nil {
		return
	}
	x.dropChild(n)
}
