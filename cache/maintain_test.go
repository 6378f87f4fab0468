package cache

import (
	"bytes"
	"path/filepath"
	"testing"
	"time"

	"rekindle/cache/internal/boltfile"
)

func TestListSumsUpEachNamespace(t *testing.T) {
	s := open(t, Options{})
	newPrompt(1, 10, 100).of("a").save(t, s)
	newPrompt(2, 6, 100).of("b").snapshot(t, s)
	got, err := s.List(ctx)
	must(t, err)
	want := []Holding{
		{Model: "a model", Fingerprint: "model", Tenant: "b", Snapshots: 1, Tokens: 6, Bytes: 600},
		{Model: "a model", Fingerprint: "model", Tenant: "a", Blocks: 3, Tokens: 10, Bytes: 1000},
	}
	for i := range want {
		if want[i].LastUsed = got[i].LastUsed; got[i] != want[i] || time.Since(got[i].LastUsed) > time.Minute {
			t.Errorf("got %+v, want %+v", got[i], want[i])
		}
	}
}

func TestVerifyRemovesADamagedBlockAndWhatFollowsIt(t *testing.T) {
	s := open(t, Options{})
	p := newPrompt(1, 16, 5000).save(t, s)
	flipIn(t, kvPath(s), p.kv(5, 6))
	if v, err := s.Verify(ctx); err != nil || v.Damaged != 1 {
		t.Fatalf("%+v, %v", v, err)
	}
	if v, err := s.Verify(ctx); err != nil || v != (Verdict{Checked: 1, Bytes: 20_000}) {
		t.Fatalf("%+v, %v", v, err)
	}
	flipIn(t, kvPath(s), s.blocks.Match(p.Sized())[0].Node().Proof[:])
	if v, err := s.Verify(ctx); err != nil || v != (Verdict{DamagedFiles: 1}) {
		t.Fatalf("%+v, %v", v, err)
	}
}

func TestPurgeLeavesNoByteOfTheTenant(t *testing.T) {
	for _, evicted := range []bool{false, true} {
		s, tenant := open(t, Options{}), "purged-tenant"
		gone, kept := newPrompt(1, 8, 5000).of(tenant).save(t, s), newPrompt(1, 8, 5000).of("b").save(t, s)
		record := newRecord("a", "x")
		record.Tenant = tenant
		s.History().Record(record)
		s.History().Record(newRecord("a", "y"))
		s.history.Flush()
		if evicted {
			s.SetQuotas(map[string]int64{tenant: 1})
			must(t, s.budget.Upkeep(ctx))
		}
		must(t, s.Purge(ctx, &tenant))
		files := append(readFile(t, kvPath(s)), readFile(t, filepath.Join(s.Dir(), "history.db"))...)
		if bytes.Contains(files, gone.kv(7, 8)[4000:]) || bytes.Contains(files, []byte(tenant)) {
			t.Error("the files still hold the tenant's bytes")
		}
		s = reopen(t, s)
		gone.expect(t, s, 0)
		kept.expect(t, s, 8)
		if n := len(s.History().Latest(9)); n != 1 {
			t.Errorf("%d prefix records are left", n)
		}
		must(t, s.Purge(ctx, nil))
		kept.expect(t, s, 0)
		kept.save(t, s).expect(t, s, 8)
	}
}

func TestCompactGivesFreePagesBack(t *testing.T) {
	s := open(t, Options{})
	newPrompt(1, 40, 250_000).of("a").save(t, s)
	kept := newPrompt(2, 9, 1000).save(t, s).snapshot(t, s)
	s.SetQuotas(map[string]int64{"a": 1})
	must(t, s.budget.Upkeep(ctx))
	must(t, s.Compact(ctx))
	if size := s.blocks.File.Size(); size > 200_000 {
		t.Errorf("the file has %d bytes", size)
	}
	kept.expectSnapshot(t, s, 9)
	kept.cut(9, 1, 2, 3, 4).save(t, s).expect(t, s, 13)
	checkWhole(t, s)
}

func TestPurgeErasesAPayloadWhoseKeyIsDamaged(t *testing.T) {
	s := open(t, Options{})
	kept, gone := newPrompt(1, 8, 5000).save(t, s), newPrompt(2, 4, 5000).of("a").save(t, s)
	key := append(boltfile.Key(s.blocks.Match(gone.Sized())[0].Node().Payload), 0, 0, 0, 0)
	must(t, s.blocks.File.View(func(tx boltfile.Tx) error {
		key = append(key, tx.Tree([]byte("pieces")).Get(key)...) // with its value, it occurs nowhere else
		return nil
	}))
	exclusively(t, s, func() { flipIn(t, kvPath(s), key) })
	must(t, s.Purge(ctx, new("a")))
	if bytes.Contains(readFile(t, kvPath(s)), gone.kv(1, 2)) || s.blocks.File.HasDamagedFile() {
		t.Error("the directory still holds the tenant's bytes")
	}
	kept.expect(t, s, 8)
	checkWhole(t, s)
}
