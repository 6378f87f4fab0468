package handover

import (
	"slices"
	"testing"

	"rekindle/backend/llamacpp/internal/placement"
	"rekindle/backend/llamacpp/internal/slotfile/sample"
)

func heldBy(t *testing.T, tenant string, tokens int) *Copy {
	c := copyOf(t, sample.Slot{Positions: sample.InOrder(tokens)}.Bytes())
	c.Holding = &placement.Holding{Scope: placement.Scope{Tenant: tenant}}
	return c
}

func TestTheTierDropsTheLeastRecentlyUsedButNeverWhatTheStoreStillNeeds(t *testing.T) {
	a, b, c, d := heldBy(t, "a", 10), heldBy(t, "b", 10), heldBy(t, "c", 10), heldBy(t, "d", 10)
	tier := Tier{Limit: 3 * a.Size}
	tier.Add(a, true)
	tier.Add(b, false)
	tier.Add(c, false)
	tier.Touch(b)
	tier.Add(d, false)
	if !slices.Equal(tier.list(), []*Copy{d, b, a}) || c.acquire() {
		t.Error("only c must have gone")
	}
	if tier.Empty(); !slices.Equal(tier.list(), []*Copy{a}) {
		t.Error("only the copy that is being committed must stay")
	}
	tier.Close()
	if tier.Committed(a); len(tier.list()) > 0 || a.acquire() {
		t.Error("a closed tier keeps a copy after its commit")
	}
}

func TestACopyReplacesOnlyThoseOfItsOwnScopeThatItExtends(t *testing.T) {
	short, others, long := heldBy(t, "a", 10), heldBy(t, "b", 10), heldBy(t, "a", 20)
	tier := Tier{Limit: 1 << 20}
	for _, c := range []*Copy{short, others, long} {
		tier.Add(c, false)
	}
	if !slices.Equal(tier.Whole(long.Holding.Scope), []*Copy{long}) || !slices.Equal(tier.Whole(others.Holding.Scope), []*Copy{others}) {
		t.Error("each scope must have its own longest copy, and no other")
	}
}
