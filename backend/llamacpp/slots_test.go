package llamacpp

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"
	"time"

	"rekindle/backend"
	"rekindle/backend/llamacpp/internal/client"
	"rekindle/backend/llamacpp/internal/placement"
)

// watchedRun has one slot. show has the engine describe that by these fields, and returns what placement is then told.
func watchedRun(t *testing.T) (r *run, show func(fields string) placement.State) {
	var shown atomic.Value
	engine := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintf(w, "[{%s}]", shown.Load()) }))
	t.Cleanup(engine.Close)
	r = &run{model: &model{}, life: t.Context(), server: client.Server{HTTP: backend.NewClient(engine.URL, "")}}
	r.slots = []slot{{SlotState: client.SlotState{Task: 1, Decoded: 7}}}
	return r, func(fields string) placement.State {
		shown.Store(fields)
		if err := r.observe(t.Context()); err != nil {
			t.Fatal(err)
		}
		return r.state()
	}
}

func sentAgo(r *run, ago time.Duration, body string) *turn {
	req := newRequest(r, backend.Request{Path: "/completion", Body: []byte(body)}, nil)
	return &turn{req: req, sent: time.Now().Add(-ago), ended: make(chan struct{})}
}

func TestNobodyWaitsForAnUnstreamedReplyWhosePrefillIsLongOver(t *testing.T) {
	for slot, waits := range map[string]bool{
		`"n_prompt_tokens":900,"next_token":[{"n_decoded":500}]`: false,
		`"n_prompt_tokens":200,"next_token":[{"n_decoded":0}]`:   true,
		// An older build has no count of tokens, and keeps that of the last reply during a prefill.
		`"next_token":[{"n_decoded":500}]`: false,
		`"next_token":[{"n_decoded":7}]`:   true,
	} {
		r, show := watchedRun(t)
		leader := sentAgo(r, 20*time.Second, `{"prompt":"x"}`)
		r.slots[0].coming = leader
		show(`"id_task":2,"is_processing":true,` + slot)
		if left := leader.patienceLeft(); left > 0 != waits {
			t.Errorf("with %s, a request that shares its prompt waits %v", slot, left)
		}
	}
}

func TestAListWhoseClientStopsReadingHoldsUpNobody(t *testing.T) {
	r, show := watchedRun(t)
	list := sentAgo(r, time.Minute, `{"prompt":["x","y"]}`)
	list.plan.Flood, r.unpinned = true, []*turn{list}
	if !show(`"id_task":2`).Flood {
		t.Error("its next task may be just about to start")
	}
	r.idleSince = r.idleSince.Add(-time.Second)
	if !show(`"id_task":2`).Flood {
		t.Error("until its reply begins, the engine may not have queued all of its tasks")
	}
	list.endPrefill(time.Second)
	if show(`"id_task":2`).Flood {
		t.Error("the engine has long been idle, and other requests still wait")
	}
}

func TestASlotThatARefusedTaskWouldHaveClearedIsErasedBeforeAnotherTenantsEmbedding(t *testing.T) {
	r, show := watchedRun(t)
	r.profile.ClearsIdle, r.profile.MultiScope, r.engine.CanCopy = true, true, true
	r.slots[0].unknown = 200
	r.clearIdle(placement.NoSlot)
	embedding := placement.Request{Scope: placement.Scope{Tenant: "b"}, Slot: placement.NoSlot, Tasks: 1, Form: placement.Embedding}
	if plan := show(`"id_task":1,"n_prompt_tokens":200`).Place(embedding, placement.Sources{}); len(plan.Erase) != 1 {
		t.Errorf("the plan is %+v", plan)
	}
}
