package placement

import "slices"

// placeLoose plans a request whose slots the engine picks: a list of prompts, embeddings, an upload.
func (s State) placeLoose(req Request) Plan {
	p := Plan{Action: Launch, Slot: NoSlot, Guard: NoSlot, Reuse: !s.MultiScope && !req.Afresh && !s.cutsBlindly(), UsesRAMCache: s.RAMCache}
	// Such a request can be isolated only by leaving it nothing of anyone else's to find.
	alone := s.MultiScope && req.Form != PromptList
	switch {
	case alone && req.Form == Unreadable && s.RAMCache:
		return Plan{Action: Refuse}
	case s.Flood && !s.MultiScope:
		p.Flood = true
		return p
	case s.Flood || s.Unseen || alone && s.Strays:
		return Plan{Action: Wait}
	}
	idle := s.Idle()
	// Tasks that find no slot wait in the engine, and take one the moment that it is free: before it could be copied.
	p.Flood = alone || req.Tasks > len(idle)-s.Promised || req.Slot != NoSlot
	// Still, it waits for a running turn only if it has no slot to start in, as it would on the bare engine. A save that is
	// queued there must go first too, or the end of a task would take that up in place of the next of these.
	noSlot := len(idle) <= s.Promised || req.Slot != NoSlot && s.Slots[req.Slot].Busy
	inTheWay := func(slot Slot) bool { return slot.Busy && (alone || slot.Copying || slot.Unsaved && noSlot) }
	if p.Flood && slices.ContainsFunc(s.Slots, inTheWay) {
		return Plan{Action: Wait}
	}
	if p = s.protect(p, req); p.Flood {
		p.Guard = NoSlot
	}
	if alone && p.Action == Launch {
		p.Erase = s.idleWhere(func(_ int, slot Slot) bool {
			return slot.length() > 0 && (slot.Holding == nil || slot.Holding.Scope != req.Scope)
		})
	}
	return p
}
