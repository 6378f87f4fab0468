package history

import (
	"maps"
	"slices"
	"strings"
	"testing"
)

func TestAReleasesNotesGetTheirOwnerAndTenant(t *testing.T) {
	h := New(MaxSize, 0)
	for key, now := range map[string]string{
		"writes":                 h.Notes("budget").key("writes"),
		"eviction":               h.Notes("budget").key("eviction"),
		"models":                 h.Notes("origin").key("models"),
		"shared.origin":          h.Notes("tier").key("shared.origin"),
		"models/http://a":        h.Notes("models").key("http://a"),
		"llamacpp/profile/a":     h.Notes("llamacpp/profile").key("a"),
		"llamacpp/pairs/a":       h.TenantNotes("llamacpp/pairs", Hints).Of("").key("a"),
		`stats/{"tenant":"a/b"}`: h.TenantNotes("stats", Figures).Of("a/b").key(`{"tenant":"a/b"}`),
		"requests/a/b":           h.TenantNotes("requests", Requests).Of("a/b").key("latest"),
		"conversation/1":         h.TenantNotes("conversation", Requests).Of("ant").key("1"),
	} {
		value := []byte(`{"tenant":"ant"}`)
		if got := currentKey(key, value); got != now || currentKey(now, value) != now {
			t.Errorf("%q became %q and then %q, want %q", key, got, currentKey(now, value), now)
		}
	}
}

func TestEachPurgeTakesItsKindsOfNote(t *testing.T) {
	for want, purge := range map[string]func(*History) error{
		"bee-figures bee-hints bee-requests":                func(h *History) error { return h.Purge(new("ant")) },
		"ant-figures bee-figures":                           func(h *History) error { return h.Purge(nil) },
		"ant-figures ant-requests bee-figures bee-requests": func(h *History) error { return h.PurgeRecords(nil) },
	} {
		h, err := Open(t.TempDir()+"/history.db", MaxSize, 0, func(step string, err error) { t.Error(step, err) })
		if err != nil {
			t.Fatal(err)
		}
		defer h.File.Close()
		kinds := map[string]Kind{"figures": Figures, "requests": Requests, "hints": Hints}
		h.Notes("owner").SetNote("fact", []byte("1"))
		for name, kind := range kinds {
			for _, tenant := range []string{"ant", "bee"} {
				h.TenantNotes("owner", kind).Of(tenant).SetNote(tenant+"-"+name, []byte("1"))
			}
		}
		err = purge(h)
		left := map[string][]byte{}
		for _, kind := range kinds {
			maps.Insert(left, h.TenantNotes("owner", kind).All())
		}
		if got := strings.Join(slices.Sorted(maps.Keys(left)), " "); err != nil || got != want || h.Notes("owner").Note("fact") == nil {
			t.Errorf("got %s and %v, want %s and the fact", got, err, want)
		}
	}
}

func TestAReleasesProfileLosesItsTenantAndNothingElse(t *testing.T) {
	for before, want := range map[string]string{
		`{"Boot":"b","Scope":{"Tenant":"ant","Salt":""},"Mixed":false}`: `{"Boot":"b","Scope":{},"Mixed":true}`,
		`{"Boot":"b","Scope":{"Tenant":"","Salt":""},"Mixed":false}`:    `{"Boot":"b","Scope":{"Tenant":"","Salt":""},"Mixed":false}`,
	} {
		if got := currentValue("llamacpp/profile/a", []byte(before)); string(got) != want {
			t.Errorf("%s became %s", before, got)
		}
	}
}
