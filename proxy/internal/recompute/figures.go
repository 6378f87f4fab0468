package recompute

import (
	"fmt"
	"slices"
	"strings"

	"rekindle/cache"
)

// Figures say what has been recomputed since this start, and what is still to be.
type Figures struct {
	Waiting
	Pins          int64 `json:"pins"` // a pin of several prompts counts once for each
	Conversations int64 `json:"conversations"`
	Failed        int64 `json:"failed"`
	Tokens        int64 `json:"tokens"`
	UsedTokens    int64 `json:"used_tokens"`
}

// Waiting counts the prompts that are to be recomputed whether or not a request uses any.
type Waiting struct {
	PendingPins          int64 `json:"pending_pins"`
	PendingConversations int64 `json:"pending_conversations"`
}

// String is "" for none.
func (w Waiting) String() string {
	var parts []string
	add := func(n int64, noun string) {
		if n > 1 {
			noun += "s"
		}
		if n > 0 {
			parts = append(parts, fmt.Sprintf("%d %s", n, noun))
		}
	}
	add(w.PendingPins, "pinned prompt")
	add(w.PendingConversations, "conversation")
	switch w.PendingPins + w.PendingConversations {
	case 0:
		return ""
	case 1:
		return parts[0] + " is being recomputed"
	}
	return strings.Join(parts, " and ") + " are being recomputed"
}

// After completes a change, as in "KV type f16 → q8_0: 12 conversations are being recomputed".
func (w Waiting) After(change string) string {
	if change == "" || w == (Waiting{}) {
		return change
	}
	return change + ": " + w.String()
}

func (f Figures) plus(o Figures) Figures {
	return Figures{
		Waiting{f.PendingPins + o.PendingPins, f.PendingConversations + o.PendingConversations},
		f.Pins + o.Pins, f.Conversations + o.Conversations, f.Failed + o.Failed, f.Tokens + o.Tokens, f.UsedTokens + o.UsedTokens,
	}
}

// count runs under mu.
func (p *Planner) count(tenant string, f Figures) { p.byTenant[tenant] = p.byTenant[tenant].plus(f) }

func (p *Planner) addFigures(tenant string, f Figures) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.paused == 0 { // or a purged tenant's would come back
		p.count(tenant, f)
	}
}

// Figures are one tenant's or, given nil, everyone's.
func (p *Planner) Figures(tenant *string) (sum Figures) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for name, f := range p.byTenant {
		if tenant == nil || *tenant == name {
			sum = sum.plus(f)
		}
	}
	for _, j := range p.jobs {
		sum = sum.plus(Figures{Waiting: j.waiting(j.queue, tenant)})
	}
	return sum
}

// WaitingFor is the part of Figures that concerns the model with this fingerprint, as it is now or as it was.
func (p *Planner) WaitingFor(fingerprint string, tenant *string) Waiting {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, j := range p.jobs {
		if slices.ContainsFunc(append(slices.Clip(j.earlier), j.model), func(m cache.Model) bool { return slices.Contains(m.StoredUnder(), fingerprint) }) {
			return j.waiting(j.queue, tenant)
		}
	}
	return Waiting{}
}

func (j *job) waiting(queue []cache.Outdated, tenant *string) (w Waiting) {
	credit := j.planner.store.RecomputeCredit(j.model)
	for _, o := range queue {
		if o.Pin == "" {
			credit--
		}
		switch {
		case tenant != nil && *tenant != o.Tenant:
		case o.Pin != "":
			w.PendingPins++
		case credit >= 0:
			w.PendingConversations++
		}
	}
	return w
}

// Forget removes a tenant's figures.
func (p *Planner) Forget(tenant string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.byTenant, tenant)
}
