package miss

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	"rekindle/cache"
	"rekindle/proxy/stats"
	"rekindle/proxy/wire"
)

func asks(texts ...string) prompt {
	p := prompt{model: "m"}
	for _, text := range texts {
		p.messages = append(p.messages, message{role: "user", text: text})
	}
	return p
}

func TestADateOrATimeIsNamedInAnyLanguage(t *testing.T) {
	for _, c := range [][2]string{
		{"当前时间：2026年12月31日 星期四 晚上11点59分。", "当前时间：2027年1月1日 星期五 上午9点05分。"},
		{"现在是14:30:05。", "现在是09:01:44。"},
		{"今天是二〇二六年十二月三十一日，星期四。", "今天是二〇二七年一月一日，星期五。"},
		{"这是第9次请求。", "这是第10次请求。"},
		{"現在の日時は２０２６年１２月３１日（木）午後１１時です。", "現在の日時は２０２７年１月１日（金）午前９時です。"},
		{"현재 시각: 2026년 12월 31일 목요일 오후 11시\n", "현재 시각: 2027년 1월 1일 금요일 오전 9시\n"},
		{"Nous sommes le jeudi 31 décembre 2026, il est 23h59. ", "Nous sommes le vendredi 1er janvier 2027, il est 0h05. "},
		{"Il est 9 h 05.\n", "Il est 14 h 30.\n"},
		{"Il est 9h05. ", "Il est 14h30. "},
		{"Heute ist Donnerstag, der 31. Dezember 2026. ", "Heute ist Freitag, der 1. Januar 2027. "},
		{"Hoy es jueves, 31 de diciembre de 2026.\n", "Hoy es viernes, 1 de enero de 2027.\n"},
		{"Hoje é quinta-feira, 31 de dezembro de 2026.\n", "Hoje é sábado, 2 de janeiro de 2027.\n"},
		{"Сегодня четверг, 31 декабря 2026 г.\n", "Сегодня пятница, 1 января 2027 г.\n"},
		{"اليوم الخميس ٣١ ديسمبر ٢٠٢٦\n", "اليوم الجمعة ١ يناير ٢٠٢٧\n"},
		{"आज गुरुवार, 31 दिसंबर 2026 है।\n", "आज शुक्रवार, 1 जनवरी 2027 है।\n"},
	} {
		for _, size := range []int{300, 6000} {
			w := newWorld(t, wire.Chat)
			dated := func(line string, seed uint64) prompt {
				return asks(prose(seed, 40)).with(func(p *prompt) { p.system = line + prose(1, size) })
			}
			w.send(dated(c[0], 2))
			w.send(agent(7).with(func(p *prompt) { p.system = prose(8, 500) }))
			if miss := w.send(dated(c[1], 3)); miss == nil || miss.At != stats.InSystem || miss.Pattern != stats.DateOrCounter {
				t.Errorf("%q before %d bytes: %+v", c[1], size, miss)
			}
		}
	}
}

func TestOtherWordsFarFromADateAreNoDate(t *testing.T) {
	w := newWorld(t, wire.Chat)
	for i, name := range []string{"Anne", "Paul"} {
		p := agent(1).with(func(p *prompt) {
			p.system = "Il est 9h05, et aujourd'hui tu parles avec une personne qui s'appelle " + name + ".\n" + p.system
		})
		if miss := w.send(p); i > 0 {
			expect(t, miss, "diverged system", systemTokens+messageTokens)
		}
	}
}

func TestKnownTextAfterAChangeIsNamed(t *testing.T) {
	const want = "diverged message known_text"
	a, b, c, d := prose(11, 1500)+"\n\n", prose(12, 1500)+"\n\n", prose(13, 1500)+"\n\n", prose(14, 1500)+"\n\n"
	for name, c := range map[string]struct {
		before, after prompt
		tokens        int
	}{
		"another order":       {asks(a + b + c + d + "Why?"), asks(c + a + d + b + "How?"), 1500},
		"after the first":     {asks(a + b + c + d), asks(a + d + c + b), 1125},
		"a time on top":       {asks("It is 09:41.\n" + a + b), asks("It is 10:02.\n" + a + b), 750},
		"a time in Chinese":   {asks("现在是上午九点。" + a), asks("现在是下午三点。" + a), 375},
		"a short message":     {asks("Il est 9h05. " + a[:420]), asks("Il est 14h30. " + a[:420]), 109},
		"a question on top":   {asks("Who wrote it? " + a + b), asks("When was it written, and where? " + a + b), 750},
		"a message a passage": {asks(a, b, c, "Why?"), asks(c, a, b, "Why?"), 1125},
		"a time in its own":   {asks(a + b), asks("It is 10:02. "+a, b), 750},
	} {
		onEachAPI(t, name, func(t *testing.T, w *world) {
			w.send(c.before)
			w.send(asks(prose(20, 900)))
			expect(t, w.send(c.after), want, c.tokens)
		})
	}
}

func TestATimeOnTopIsNamedHoweverOftenItChanges(t *testing.T) {
	w, named := newWorld(t, wire.Completions), 0
	for minute := range 200 {
		text := fmt.Sprintf("Minute %d.\n%s", minute, prose(1, 3000))
		if miss := w.sendRaw(fmt.Appendf(nil, `{"prompt":%q}`, text), text); miss.Pattern == stats.KnownText {
			named++
		}
	}
	if named != 199 {
		t.Errorf("%d of 199 were named", named)
	}
}

func TestAnotherQuestionAfterADocumentIsNoKnownTextEvenIfTheDocumentWasLost(t *testing.T) {
	w, random := newWorld(t, wire.Chat), rand.New(rand.NewPCG(5, 6))
	for seed := range uint64(60) {
		document := prose(1000+seed, 300+random.IntN(5000))
		for question := range uint64(3) {
			if random.IntN(2) == 0 {
				w.memory = nil
			}
			if miss := w.send(asks(document + prose(5000+3*seed+question, 20+random.IntN(600)))); miss != nil && miss.Pattern == stats.KnownText {
				t.Fatalf("document %d, question %d: %+v", seed, question, miss)
			}
		}
	}
}

func TestPassagesOfASystemPromptInAnotherOrderAreKnownText(t *testing.T) {
	w, a, b := newWorld(t, wire.Chat), prose(11, 1500)+"\n", prose(12, 1500)+"\n"
	w.send(asks("Why?").with(func(p *prompt) { p.system = a + b }))
	expect(t, w.send(asks("How?").with(func(p *prompt) { p.system = b + a })), "diverged system known_text", 750)
}

func TestASecondQuestionToAModelWithStateFindsNoSnapshot(t *testing.T) {
	for _, f := range []*wire.Format{wire.Chat, wire.Completions} {
		w, document := newWorld(t, f), prose(1, 3000)
		w.storage.Snapshots = true
		ask := func(question string, cached int) *stats.Miss {
			text := document + question
			body := asks(text).body(f)
			if f == wire.Completions {
				body = fmt.Appendf(nil, `{"prompt":%q}`, text)
			}
			tokens := make([]int32, len(text)/4)
			for i := range tokens {
				tokens[i] = int32(le.Uint32([]byte(text[4*i:])))
			}
			return w.counted(body, len(tokens), cached, tokens...)
		}
		ask(prose(2, 400), 0)
		expect(t, ask(prose(3, 400), 0), "no_snapshot", 750)
		w.expectTwice(stats.NoSnapshot, 736)
		expect(t, ask(prose(4, 400), 750), "new_prompt", 100)
		// Now one has stood there, so its loss has another reason. So has that of a whole prompt.
		expect(t, ask(prose(4, 400), 0), "evicted", 850)
	}
}

func TestASystemPromptThatIsLostHadItsSnapshot(t *testing.T) {
	w := newWorld(t, wire.Chat)
	w.storage.Snapshots = true
	w.send(agent(1))
	w.memory, w.Run = nil, "2"
	expect(t, w.send(agent(2)), "restarted", toolTokens+systemTokens)
}

func TestAPromptThatALimitKeptOffTheDiskIsNotBlamedOnARestart(t *testing.T) {
	for limit, want := range map[cache.Limit]string{
		cache.DailyWritesLimit: "daily_writes", cache.SizeLimit: "store_full", cache.DiskLimit: "disk_full", cache.QuotaLimit: "quota_full", cache.SaveFailed: "save_failed",
	} {
		for _, p := range []prompt{agent(1), asks(prose(1, 430))} {
			w := newWorld(t, wire.Chat)
			w.send(p)
			w.memory, w.Run, w.storage.Refused = nil, "2", limit
			expect(t, w.send(p), "not_saved "+want, len(w.render(p))/4)
		}
	}
}

func TestAMissOfAnySizeHasAReason(t *testing.T) {
	for _, tokens := range []int{8, 20, 63, 64, 109, 127} {
		w, body := newWorld(t, wire.Chat), asks(strings.Repeat("word", tokens)).body(wire.Chat)
		expect(t, w.counted(body, tokens, 0), "new_prompt", tokens)
		expect(t, w.counted(body, tokens, tokens-1), "none", 0)
		w.Run = "2"
		expect(t, w.counted(body, tokens, 0), "remainder", tokens)
		w.Run, w.storage.Off = "3", true
		expect(t, w.counted(body, tokens, 1), "restarted nothing_saved", tokens-1)
		w.Fingerprint = "other weights"
		expect(t, w.counted(body, tokens, 0), "model_changed", tokens)
	}
}

func TestATimeOnTopOfAChatsFirstMessageIsNamed(t *testing.T) {
	w := newWorld(t, wire.Chat)
	chat := func(time string) prompt {
		p := asks(time+prose(1, 2000), prose(2, 500), "Why?")
		p.messages[1].role = "assistant"
		return p
	}
	w.send(chat("[09:41] "))
	if miss := w.send(chat("[09:42] ")); miss == nil || miss.Cause != stats.Diverged || *miss.Message != 1 || miss.Tokens < 400 {
		t.Errorf("%+v", miss)
	}
}

func TestARequestThatTurnsReuseOffIsNoEviction(t *testing.T) {
	for _, tokens := range []int{100, 1000} {
		w := newWorld(t, wire.Completions)
		body := func(reuse bool) []byte {
			return fmt.Appendf(nil, `{"prompt":%q,"cache_prompt":%t}`, strings.Repeat("word", tokens), reuse)
		}
		expect(t, w.counted(body(false), tokens, 0), "new_prompt", tokens)
		expect(t, w.counted(body(false), tokens, 0), "reuse_off", tokens)
		if miss := w.counted(body(true), tokens, 0); miss.Cause == stats.ReuseOff {
			t.Errorf("%+v", miss)
		}
	}
}
