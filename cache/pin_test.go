package cache

import (
	"errors"
	"os"
	"path/filepath"
	"regexp"
	"testing"
	"time"
)

// flood saves several times what a store of 4 MiB holds.
func flood(t testing.TB, s *Store, tenant string) {
	t.Helper()
	for seed := 100; seed < 130; seed++ {
		newPrompt(seed, 40, 8<<10).of(tenant).save(t, s)
	}
}

func (p prompt) turns() prompt {
	p.Namespace = p.Namespace.ForTurns()
	return p
}

func refused(t testing.TB, err error, pattern string) {
	t.Helper()
	if !errors.Is(err, ErrRefused) || !regexp.MustCompile(pattern).MatchString(err.Error()) {
		t.Fatalf("got %v, want a refusal like %q", err, pattern)
	}
}

func TestPinOutlastsEvictionThinningCompactionAndRestartsUntilUnpinned(t *testing.T) {
	for _, policy := range []string{"lru", "alive"} {
		s := open(t, Options{Dir: memoryDir(t), MaxSize: 4 << 20, Eviction: policy})
		p, loose := newPrompt(1, 22, 4<<10).save(t, s), newPrompt(2, 22, 4<<10).save(t, s)
		lasting, turn := p.cut(10).snapshot(t, s), p.cut(21).turns().snapshot(t, s)
		must(t, s.Pin(ctx, "team", p.Chain))
		p.cut(22, 7, 8, 9).save(t, s) // which would replace its short last block
		must(t, s.RemoveSnapshots(ctx, turn.Chain, 21))
		flood(t, s, "")
		must(t, s.Compact(ctx))
		s = reopen(t, s)
		flood(t, s, "")
		loose.expect(t, s, 0)
		if s.Match(p.Chain).Tokens != 22 || s.MatchSnapshot(lasting.Chain).Tokens != 10 || s.MatchSnapshot(turn.Chain).Tokens != 21 {
			t.Fatalf("%s: a part of the pin is gone", policy)
		}
		if pins := s.Pins(); len(pins) != 1 || pins[0].Name != "team" || SharedTokens(pins[0].Chains[0].Tokens, p.Tokens) != 22 {
			t.Fatalf("the pins are %+v", pins)
		}
		must(t, s.Unpin(ctx, "team"))
		refused(t, s.Unpin(ctx, "team"), `no pin named "team"`)
		s = reopen(t, s)
		flood(t, s, "")
		p.expect(t, s, 0)
	}
}

func TestPinOutlastsMaxAge(t *testing.T) {
	s := open(t, Options{})
	p := newPrompt(1, 8, 64).save(t, s)
	longer := p.cut(8, 1, 2, 3, 4).save(t, s)
	must(t, s.Pin(ctx, "team", p.Chain))
	s.opts.MaxAge = time.Millisecond
	s = reopen(t, s)
	eventually(t, "the rest has expired", func() bool { return s.Match(longer.Chain).Tokens < 12 })
	must(t, s.budget.Upkeep(ctx))
	longer.expect(t, s, 8)
}

func TestPinThatCannotFitIsRefusedWithBothSizes(t *testing.T) {
	s := open(t, Options{Dir: memoryDir(t), MaxSize: 4 << 20, Quotas: map[string]int64{"a": 1 << 20}})
	first := newPrompt(1, 40, 16<<10).of("a").save(t, s)
	must(t, s.Pin(ctx, "first", first.Chain))
	must(t, s.Pin(ctx, "same again", first.Chain))
	second := newPrompt(2, 40, 16<<10).of("a").save(t, s)
	refused(t, s.Pin(ctx, "second", second.Chain), `needs 690 KiB, and the quota of tenant "a" has room for 334 KiB beside the 690 KiB`)
	refused(t, s.Pin(ctx, "huge", newPrompt(3, 80, 64<<10).save(t, s).Chain), `needs 5.1 MiB, and the store has room for 2.7 MiB`)
	one, two := newPrompt(6, 32, 64<<10).save(t, s), newPrompt(7, 48, 64<<10).save(t, s) // which evicts the other
	refused(t, s.Pin(ctx, "both", one.Chain, two.Chain), `needs 5.1 MiB, and the store has room for 2.7 MiB`)

	hybrid := newPrompt(4, 8, 64).of("a").save(t, s)
	prompt{hybrid.Chain, 128 << 10}.snapshot(t, s)
	refused(t, s.Pin(ctx, "state", hybrid.Chain), `needs 1.0 MiB, and the quota`)
	refused(t, s.Pin(ctx, "absent", newPrompt(5, 8, 64).Chain), `only 0 of the prompt's 8 tokens`)
	refused(t, s.CheckStored(ctx, first.Chain, second.Chain), `only \d+ of the prompt's 40 tokens`)
	must(t, s.CheckStored(ctx, first.Chain))
	refused(t, s.Pin(ctx, "a\nb", first.Chain), `cannot name a pin`)
	first.expect(t, s, 40)
	if len(s.Pins()) != 2 || s.Usage()["a"].Bytes > 1<<20 {
		t.Errorf("%d pins, and the tenant uses %+v", len(s.Pins()), s.Usage()["a"])
	}
}

func TestPinReplacesTheOneOfItsName(t *testing.T) {
	s := open(t, Options{Dir: memoryDir(t), MaxSize: 4 << 20})
	old, current := newPrompt(1, 8, 64).save(t, s), newPrompt(2, 8, 64).save(t, s)
	must(t, s.Pin(ctx, "team", old.Chain))
	must(t, s.Pin(ctx, "team", current.Chain))
	flood(t, s, "")
	old.expect(t, s, 0)
	current.expect(t, s, 8)
}

func TestLoweredQuotaOutranksTheNewestPins(t *testing.T) {
	s := open(t, Options{Dir: memoryDir(t)})
	older, newer := newPrompt(1, 40, 16<<10).save(t, s), newPrompt(2, 40, 16<<10).save(t, s)
	must(t, s.Pin(ctx, "older", older.Chain))
	must(t, s.Pin(ctx, "newer", newer.Chain))
	s.SetQuotas(map[string]int64{"": 1 << 20})
	must(t, s.budget.Upkeep(ctx))
	older.expect(t, s, 40)
	if used := s.Usage()[""].Bytes; used > 1<<20 || len(s.Pins()) != 2 {
		t.Errorf("the tenant uses %d bytes, with %d pins", used, len(s.Pins()))
	}
}

func TestPinHoldsItsKVAgainAfterDamage(t *testing.T) {
	s := open(t, Options{Dir: memoryDir(t), MaxSize: 4 << 20})
	p := newPrompt(1, 12, 4<<10).save(t, s)
	must(t, s.Pin(ctx, "team", p.Chain))
	flipIn(t, kvPath(s), p.kv(4, 5)[:32])
	p.expect(t, s, 4)
	p.save(t, s)
	flood(t, s, "")
	p.expect(t, s, 12)
}

func TestRepairCopiesPinsFirst(t *testing.T) {
	s := open(t, Options{Dir: memoryDir(t), MaxSize: 16 << 20})
	p := newPrompt(1, 12, 4<<10).save(t, s)
	must(t, s.Pin(ctx, "team", p.Chain))
	flood(t, s, "")
	must(t, s.Close())
	must(t, os.Rename(kvPath(s), kvPath(s)+".damaged"))
	s = open(t, Options{Dir: s.Dir(), MaxSize: 2 << 20})
	must(t, s.budget.Prepare(ctx))
	flood(t, s, "")
	p.expect(t, s, 12)
}

func TestDamagedPinFileCostsOnlyThatPin(t *testing.T) {
	s := open(t, Options{})
	p := newPrompt(1, 8, 64).save(t, s)
	must(t, s.Pin(ctx, "one", p.Chain))
	must(t, s.Pin(ctx, "two", p.Chain))
	files, _ := filepath.Glob(filepath.Join(s.Dir(), "pins", "*"))
	flipIn(t, files[0], []byte("Tokens"))
	s = reopen(t, s)
	if len(s.Pins()) != 1 || s.Counters().Errors != 1 {
		t.Errorf("%d pins and %d errors", len(s.Pins()), s.Counters().Errors)
	}
}

func TestTenantsPurgeTakesItsPins(t *testing.T) {
	s := open(t, Options{})
	for _, tenant := range []string{"a", "b"} {
		must(t, s.Pin(ctx, tenant, newPrompt(1, 8, 64).of(tenant).save(t, s).Chain))
	}
	must(t, s.Purge(ctx, new("a")))
	s = reopen(t, s)
	newPrompt(1, 8, 64).of("a").expect(t, s, 0)
	if pins := s.Pins(); len(pins) != 1 || pins[0].Name != "b" {
		t.Errorf("the pins are %+v", pins)
	}
}
