package profile

import (
	"encoding/json"
	"fmt"
	"slices"
	"testing"

	"rekindle/backend/llamacpp/internal/digest"
	"rekindle/cache"
)

// The values are those that stores were written with. A change to any of them orphans stored KV.

const storedProfile = `{"Format":2,"Boot":"b","Run":"r","Fingerprint":"f","Saves":true,"ClearsIdle":true,"Version":4,"Packed":1,"Known":true,` +
	`"Rows":{"CellExtra":12,"NoV":true,"Streams":2,"Head":"AQ==","Sections":[{"Head":"Ag==","RowBytes":3,"Planes":4}]},` +
	`"Draft":{"CellExtra":0,"NoV":false,"Streams":1,"Head":null,"Sections":null},"Stateful":true,"Variant":"split-x","DraftSum":"0123456789abcdef",` +
	`"Sliding":true,"Window":128,"Chunked":true,"Checkpoints":true,"Sizes":{"Token":32,"State":72,"WindowToken":0},` +
	`"Scope":{"Tenant":"t","Salt":"s","Variant":"v"},"Mixed":true,"OffDisk":true}`

func TestAStoredProfileReadsBackWholeAndNamesTheSameChains(t *testing.T) {
	var p Profile
	if err := json.Unmarshal([]byte(storedProfile), &p); err != nil {
		t.Fatal(err)
	}
	if again, _ := json.Marshal(p); string(again) != storedProfile {
		t.Errorf("it is written as %s", again)
	}
	p.Model.Aliases = aliases(p.Structure, p.Structure, "e")
	var keys []string
	for _, form := range p.RestoreForms() {
		keys = append(keys, fmt.Sprintf("%x", cache.Chain{Namespace: Namespace(form, *p.Scope, ""), Tokens: []int32{1}}.Key()))
	}
	if want := []string{"5de6fc5f12855e54", "d77b48382545ffcf", "e0f27dbbbba8ae54", "9bbf0bd1ff1cf6a1", "723b2fa5947070d5", "9f702340c17e907d"}; !slices.Equal(keys, want) {
		t.Errorf("the keys are %q, want %q", keys, want)
	}
}

func TestFingerprintsAreDigestedAsInTheReleases(t *testing.T) {
	if got := digest.Of("llamacpp", digest.Of("a"), "b"); got != "0b674f2fa608cd1452c59db13568f165" {
		t.Errorf("got %s", got)
	}
}
