package cache

import (
	"fmt"
	"testing"
)

func TestScarceWritesGoToWhatIsLikeliestToReturn(t *testing.T) {
	const limit = 2 << 20
	s := open(t, Options{Dir: memoryDir(t), MaxDailyWrites: limit})
	stranger := func(seed int) chat {
		c := chat{prompt: newPrompt(0, 0, 512)}
		return c.with(seed, 14)
	}
	for seed := 100; s.Counters().SavesPassedOver < 2; seed++ {
		stranger(seed).ask(t, s, fmt.Sprint(seed), 5)
	}
	if c := s.Counters(); c.DailyWrites < limit*7/10 || c.DailyWrites > limit*3/4 || c.TokensPassedOver < 20 || c.SavesDropped+c.Errors != 0 {
		t.Fatalf("new conversations are passed over at %+v", c)
	}
	s = reopen(t, s)

	system := newChat(14)
	system.hybrid = true
	first := system.with(10, 9).ask(t, s, "first", 11)
	if first.reach(s) != 0 {
		t.Errorf("after a restart, a new conversation stored %d tokens", first.reach(s))
	}
	other := system.with(20, 9).ask(t, s, "other", 21)
	if rows := s.Match(other.Chain).Tokens; other.reach(s) != 14 || rows != 16 {
		t.Errorf("one with a shared system prompt stored %d tokens and %d rows, want just that prompt", other.reach(s), rows)
	}
	second := first.with(12, 4).ask(t, s, "second", 13)
	if second.reach(s) != len(second.Tokens) {
		t.Errorf("one that came back stored %d tokens, want all", second.reach(s))
	}

	long := second.with(14, 2000)
	long.hybrid = false
	long.ask(t, s, "long", 15)
	collected := s.CollectChains("warm")
	stranger(30).ask(t, s, "warm", 31)
	must(t, s.Pin(ctx, "team", collected()...))
	collected = s.CollectChains("too much")
	stranger(40).with(41, 400).ask(t, s, "too much", 42)
	refused(t, s.Pin(ctx, "more", collected()...), "max_daily_writes")
	if c := s.Counters(); c.DailyWrites > limit || c.DailyWrites < limit*99/100 {
		t.Errorf("%d bytes were written, under a limit of %d", c.DailyWrites, limit)
	}

	s.SetMaxDailyWrites(0)
	if c := stranger(50).ask(t, s, "unlimited", 51); c.reach(s) != 20 {
		t.Errorf("with the limit lifted, %d tokens were stored", c.reach(s))
	}
}

func TestSaveThatIsPassedOverAsksItsEngineForNothing(t *testing.T) {
	s := open(t, Options{Dir: memoryDir(t), MaxDailyWrites: 1 << 20})
	newPrompt(1, 400, 4<<10).save(t, s)
	must(t, s.Save(ctx, newPrompt(2, 8, 4<<10).Chain, func(int) ([]byte, error) {
		t.Error("a payload was asked for")
		return nil, nil
	}))
}
