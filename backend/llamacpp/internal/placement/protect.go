package placement

import (
	"slices"
)

// protect adds to a restore or a launch what must come first, so that no turn is lost and nothing passes for the request's own.
func (s State) protect(p Plan, req Request) Plan {
	p.Guard = NoSlot
	anyMayGo := s.ClearsIdle || p.Slot == NoSlot || req.Tasks > 1 || s.crowded(p, req)
	p.Copy = s.idleWhere(func(at int, slot Slot) bool {
		if at == p.Slot {
			return slot.Copying || slot.Unsaved && !p.Carry
		}
		return anyMayGo && (slot.Unsaved || slot.Copying)
	})
	if len(p.Copy) > 0 {
		p.Action = Copy
		return p
	}
	if s.ClearsIdle {
		var wait bool
		if p.Guard, wait = s.guard(); wait {
			return Plan{Action: Wait}
		}
	}
	p.Erase = s.idleWhere(func(at int, slot Slot) bool { return slot.length() > 0 && s.mustErase(at, p, req) })
	p.UsesRAMCache = s.usesRAMCache(p, req)
	return p
}

// crowded reports whether the engine may have to empty an idle slot to make room for req and the replies.
func (s State) crowded(p Plan, req Request) bool {
	used := max(len(req.Tokens), p.Have) + s.Context/8
	for at, slot := range s.Slots {
		if at != p.Slot {
			used += slot.length()
		}
	}
	return s.SharedPool && used > s.Context
}

func (s State) mustErase(at int, p Plan, req Request) bool {
	slot := s.Slots[at]
	// The engine would spend as long on moving it to its RAM cache as rekindle has spent on its copy.
	copied := s.RAMCache && slot.Kept == InMemory
	switch {
	case !s.CanCopy:
		return false
	case at != p.Slot:
		return copied && (s.ClearsIdle || p.Slot == NoSlot && len(s.Slots) == 1 && !req.Shifts)
	case p.Action == Restore || p.Have > 0:
		return false
	}
	// A task that ends before its first batch leaves its slot as it was, and that must not pass for the request's.
	foreign := s.MultiScope && (slot.Holding == nil || slot.Holding.Scope != req.Scope)
	return foreign || copied && !req.Shifts
}

// guard picks the running task to queue a save behind, since the launch would clear its slot if it ended just before.
//
// Only one save can wait in the engine. When a task ends, the engine takes up the first call that it has put off, whichever
// slot that is for, so a second would stay behind. Nor is it certain to read that save before the launch, which
// comes on another connection. So a task that is known to be about to end is waited for instead.
func (s State) guard() (at int, wait bool) {
	at = NoSlot
	for i, slot := range s.Slots {
		switch {
		case !slot.Busy || !slot.Unsaved || slot.Copying || slot.Phase == Prefilling:
		case slot.Phase == Ending:
			return NoSlot, true
		case at == NoSlot || slot.Used.Before(s.Slots[at].Used): // the oldest reply is the likeliest to end
			at = i
		}
	}
	if slices.ContainsFunc(s.Slots, func(slot Slot) bool { return slot.Busy && slot.Copying }) {
		return NoSlot, false
	}
	return at, false
}

func (s State) usesRAMCache(p Plan, req Request) bool {
	for at, slot := range s.Slots {
		if !s.RAMCache || !slot.Busy && slot.length() < TrivialTokens || slices.Contains(p.Erase, at) {
			continue
		}
		if at != p.Slot || !s.usesAsItIs(slot.Holding, req) {
			return true
		}
	}
	return s.RAMCache && req.Tasks > 1
}
