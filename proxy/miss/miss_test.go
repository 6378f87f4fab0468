package miss

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"rekindle/cache"
	"rekindle/proxy/stats"
	"rekindle/proxy/wire"
)

type obj = map[string]any

// prose is about size bytes of sentences, the same for the same seed.
func prose(seed uint64, size int) string {
	words := strings.Fields("the a cache engine prompt token file reads writes keeps loses every some long short and then but")
	random := rand.New(rand.NewPCG(seed, 1))
	var b strings.Builder
	for b.Len() < size {
		b.WriteString(words[random.IntN(len(words))] + []string{" ", " ", " ", " ", " ", " ", " ", " ", ". ", ".\n"}[random.IntN(10)])
	}
	return b.String()
}

type message struct{ role, text, reasoning string }

// prompt can be written in each API.
type prompt struct {
	model, system string
	tools         []uint64
	messages      []message
	extra         obj
}

// agent has a system prompt, tools, and five messages of which the answers have reasoning.
func agent(seed uint64) prompt {
	p := prompt{model: "m", system: prose(1, 6000), tools: []uint64{1, 2, 3, 4, 5, 6}}
	for i := range uint64(5) {
		m := message{role: "user", text: prose(100*seed+i, 1500)}
		if i%2 == 1 {
			m.role, m.reasoning = "assistant", prose(100*seed+50+i, 800)
		}
		p.messages = append(p.messages, m)
	}
	return p
}

func (p prompt) with(change func(*prompt)) prompt {
	p.messages, p.tools = slices.Clone(p.messages), slices.Clone(p.tools)
	change(&p)
	return p
}

func (p prompt) nextTurn() prompt {
	n := uint64(len(p.messages))
	return p.with(func(p *prompt) {
		p.messages = append(p.messages, message{role: "assistant", text: prose(7000+n, 400)}, message{role: "user", text: prose(8000+n, 900)})
	})
}

func (p prompt) body(f *wire.Format) []byte {
	body, tools, messages := obj{"model": p.model}, []obj{}, []obj{}
	for _, id := range p.tools {
		tool := obj{"name": fmt.Sprint("tool", id), "description": prose(id+900, 1500)}
		if f == wire.Chat {
			tool = obj{"type": "function", "function": tool}
		}
		tools = append(tools, tool)
	}
	switch f {
	case wire.Chat:
		messages = append(messages, obj{"role": "system", "content": p.system})
	case wire.Messages:
		body["system"] = []obj{{"type": "text", "text": p.system}}
	default:
		body["instructions"] = p.system
	}
	for _, m := range p.messages {
		item := obj{"role": m.role, "content": m.text}
		switch {
		case m.reasoning == "":
		case f == wire.Chat:
			item["reasoning_content"] = m.reasoning
		case f == wire.Messages:
			item["content"] = []obj{{"type": "thinking", "thinking": m.reasoning, "signature": "s"}, {"type": "text", "text": m.text}}
		default:
			messages = append(messages, obj{"type": "reasoning", "content": []obj{{"type": "reasoning_text", "text": m.reasoning}}})
		}
		messages = append(messages, item)
	}
	if body["tools"] = tools; f == wire.Responses {
		body["input"] = messages
	} else {
		body["messages"] = messages
	}
	maps.Copy(body, p.extra)
	encoded, _ := json.Marshal(body)
	return encoded
}

// world is a real history, and an engine that reuses the longest prefix that it has seen, at 4 bytes a token.
type world struct {
	t      testing.TB
	dir    string
	store  *cache.Store
	format *wire.Format
	cache.PrefixRecord
	memory                       []string
	systemFirst, dropsOldThought bool   // its chat template
	opening                      string // which it prints first
	stabilise                    wire.Stabilisers
	tellsTokens                  bool
	storage                      Storage
	daysLater                    int
	twice                        stats.Twice // of the last request
}

func newWorld(t testing.TB, f *wire.Format) *world {
	w := &world{t: t, dir: t.TempDir(), format: f, PrefixRecord: cache.PrefixRecord{Backend: "b", Run: "1", Fingerprint: "f"}}
	w.open()
	t.Cleanup(func() { w.store.Close() })
	return w
}

func (w *world) open() {
	var err error
	if w.store, err = cache.Open(cache.Options{Dir: w.dir, MaxSize: 1 << 30}); err != nil {
		w.t.Fatal(err)
	}
}

func (w *world) render(p prompt) string {
	tools := ""
	for _, id := range p.tools {
		tools += prose(id+900, 1500)
	}
	text := tools + p.system
	if w.systemFirst {
		text = p.system + tools
	}
	for i, m := range p.messages {
		if w.dropsOldThought && slices.ContainsFunc(p.messages[i:], func(m message) bool { return m.role == "user" }) {
			m.reasoning = ""
		}
		text += m.role + m.reasoning + m.text
	}
	return w.Tenant + p.model + fmt.Sprint(p.extra) + w.opening + text
}

func (w *world) send(p prompt) *stats.Miss { return w.sendRaw(p.body(w.format), w.render(p)) }

func longestShared(earlier []string, text string) (longest int) {
	for _, old := range earlier {
		n := 0
		for n < min(len(old), len(text)) && old[n] == text[n] {
			n++
		}
		longest = max(longest, n)
	}
	return longest
}

func (w *world) sendRaw(body []byte, rendered string) *stats.Miss {
	cached := longestShared(w.memory, rendered)
	w.memory = append(w.memory, rendered)
	var tokens []int32
	for i := 0; w.tellsTokens && i+4 <= len(rendered); i += 4 {
		tokens = append(tokens, int32(le.Uint32([]byte(rendered[i:i+4]))))
	}
	return w.counted(body, len(rendered)/4, cached/4, tokens...)
}

func (w *world) counted(body []byte, promptTokens, cachedTokens int, tokens ...int32) *stats.Miss {
	return w.begin(body)(promptTokens, cachedTokens, tokens...)
}

// begin has a request arrive, and returns what ends it.
func (w *world) begin(body []byte) func(promptTokens, cachedTokens int, tokens ...int32) *stats.Miss {
	r, err := w.format.Parse(w.stabilise.Apply(w.format.Path, body), w.Tenant)
	if err != nil {
		w.t.Fatal(err)
	}
	history, serving := w.store.History(), w.PrefixRecord
	serving.Hashes, serving.At = r.Hashes, time.Now().AddDate(0, 0, w.daysLater)
	before := history.Last(r.Hashes)
	return func(promptTokens, cachedTokens int, tokens ...int32) *stats.Miss {
		found := Diagnose(history, Served{r, serving.At, before, nil, &serving, promptTokens, cachedTokens}, tokens, w.storage)
		serving.Note, w.twice = found.Note, found.Twice
		history.Record(&serving)
		return found.Miss
	}
}

// expect takes a miss's cause, place, pattern and stabiliser, and its tokens to within 15%.
func expect(t *testing.T, miss *stats.Miss, want string, tokens int) {
	t.Helper()
	got, cost := "none", 0
	if miss != nil {
		got, cost = strings.Join(strings.Fields(fmt.Sprintf("%s %s %s %s", miss.Cause, miss.At, miss.Pattern, miss.Stabiliser)), " "), miss.Tokens
	}
	if got != want || 100*cost < 85*tokens || 100*cost > 115*tokens {
		t.Errorf("got %q for %d tokens, want %q for about %d", got, cost, want, tokens)
	}
}

func onEachAPI(t *testing.T, name string, test func(*testing.T, *world)) {
	for _, f := range []*wire.Format{wire.Chat, wire.Responses, wire.Messages} {
		for _, systemFirst := range []bool{false, true} {
			t.Run(fmt.Sprintf("%s%s/systemFirst=%v", name, f.Path, systemFirst), func(t *testing.T) {
				w := newWorld(t, f)
				w.systemFirst, w.tellsTokens = systemFirst, f == wire.Messages
				test(t, w)
			})
		}
	}
}

// The tokens of an agent's tools, system prompt and messages.
const toolTokens, systemTokens, messageTokens, agentTokens = 2250, 1500, 2290, 6040

func TestAChangeToTheSystemPromptIsNamed(t *testing.T) {
	const date = "diverged system date_or_counter drop_lines"
	for name, c := range map[string]struct{ before, after, want string }{
		"date":    {"Today is Friday, December 31, 2026, 11:59 PM.\n", "Today is Saturday, January 1, 2027, 12:00 AM.\n", date},
		"counter": {"Request 9 of this session. ", "Request 10 of this session. ", date},
		"uuid":    {"Session 7d444840-9dc0-abcd-b245-5ffdce74fad2\n", "Session e902893a-9d22-3c7e-a7b8-d6e313b71d9f\n", date},
		"billing": {
			"x-anthropic-billing-header: cc_version=2.1.0.3c7; cch=1a2b3;\n", "x-anthropic-billing-header: cc_version=2.1.0.3c7; cch=abcde;\n",
			"diverged system billing_header drop_billing_header",
		},
		"billing and more": {
			"x-anthropic-billing-header: cch=1;\nBranch main.\n", "x-anthropic-billing-header: cch=2;\nBranch topic.\n",
			"diverged system billing_header drop_billing_header",
		},
		"iso time":           {"Now: 2026-12-31T23:59:00Z, or 12/31/2026\n", "Now: 2027-01-01T00:00:10Z, or 1/1/2027\n", date},
		"path":               {"Your memory is at `/home/u/.claude/projects/-src-app1/memory/`. ", "Your memory is at `/home/u/.claude/projects/-src-app2/memory/`. ", "diverged system path"},
		"path with no digit": {"cwd=C:\\src\\shop\n", "cwd=C:\\src\\blog\n", "diverged system path"},
		"name with a digit":  {"You work on project1.\n", "You work on project2.\n", "diverged system"},
		"other words":        {"You work on the branch main.\n", "You work on the branch topic.\n", "diverged system"},
	} {
		onEachAPI(t, name, func(t *testing.T, w *world) {
			open := func(line string) func(*prompt) { return func(p *prompt) { p.system = line + p.system } }
			tools := map[bool]int{true: toolTokens}[w.systemFirst]
			w.send(agent(1).with(open(c.before)))
			expect(t, w.send(agent(1).nextTurn().with(open(c.after))), c.want, tools+systemTokens+messageTokens)

			// Another conversation loses the instructions only.
			w = newWorld(t, w.format)
			w.systemFirst = tools > 0
			w.send(agent(1).with(open(c.before)))
			expect(t, w.send(agent(2).with(open(c.after))), c.want, tools+systemTokens)
		})
	}
}

func TestAChangeToTheToolsIsNamed(t *testing.T) {
	for want, change := range map[string]func(*prompt){
		"diverged tools reordered_tools sort_tools": func(p *prompt) { slices.Reverse(p.tools) },
		"diverged tools": func(p *prompt) { p.tools[0] = 9 },
	} {
		onEachAPI(t, want, func(t *testing.T, w *world) {
			w.send(agent(1))
			expect(t, w.send(agent(1).nextTurn().with(change)), want, agentTokens-map[bool]int{true: systemTokens}[w.systemFirst])
		})
	}
}

func TestAChangeToTheHistoryIsNamedWithItsMessage(t *testing.T) {
	for _, c := range []struct {
		want   string
		tokens int
		index  [3]int // in Chat, Responses and Messages
		change func(*prompt)
	}{
		{"diverged message", 1330, [3]int{3, 3, 2}, func(p *prompt) { p.messages[2].text = prose(77, 1500) }},
		{"diverged message reasoning_stripped", 1500, [3]int{2, 1, 1}, func(p *prompt) { p.messages[1].reasoning, p.messages[3].reasoning = "", "" }},
		{"diverged message history_trimmed", 1330, [3]int{1, 0, 0}, func(p *prompt) { p.messages = p.messages[2:] }},
	} {
		onEachAPI(t, c.want, func(t *testing.T, w *world) {
			w.send(agent(1))
			w.send(agent(2))
			miss := w.send(agent(1).nextTurn().with(c.change))
			expect(t, miss, c.want, c.tokens)
			if want := c.index[slices.Index([]*wire.Format{wire.Chat, wire.Responses, wire.Messages}, w.format)]; miss == nil || miss.Message == nil || *miss.Message != want {
				t.Errorf("got %+v, want message %d", miss, want)
			}
		})
	}
}

func TestThinkTagsStrippedFromTextAreReasoning(t *testing.T) {
	w, plain := newWorld(t, wire.Chat), agent(1).with(func(p *prompt) { p.messages[1].reasoning = "" })
	w.send(plain.with(func(p *prompt) { p.messages[1].text = "<think>" + prose(5, 600) + "</think>\n\n" + p.messages[1].text }))
	expect(t, w.send(plain.nextTurn()), "diverged message reasoning_stripped", 1700)
}

func TestReasoningThatTheTemplateDropsIsNoEviction(t *testing.T) {
	w := newWorld(t, wire.Chat)
	w.dropsOldThought = true
	working := agent(1).with(func(p *prompt) { p.messages[2].role, p.messages[4].role = "tool", "tool" })
	w.send(working)
	expect(t, w.send(working.nextTurn()), "diverged message reasoning_stripped", 1910)

	w.send(working)
	w.memory = nil
	expect(t, w.send(working.with(func(p *prompt) { p.messages = append(p.messages, message{role: "user", text: "Go on."}) })), "evicted", 5650)
}

func TestNextTurnsAndRepeatsAreNoMiss(t *testing.T) {
	onEachAPI(t, "", func(t *testing.T, w *world) {
		expect(t, w.send(agent(1)), "new_prompt", agentTokens)
		expect(t, w.send(agent(1)), "none", 0)
		expect(t, w.send(agent(1).nextTurn()), "none", 0)
		expect(t, w.send(agent(1)), "none", 0)
		expect(t, w.send(agent(1).nextTurn().with(func(p *prompt) { p.messages = append(p.messages, message{role: "user", text: prose(3, 90000)}) })), "none", 0)
	})
}

func TestUnrelatedPromptsAreNew(t *testing.T) {
	onEachAPI(t, "", func(t *testing.T, w *world) {
		w.send(agent(1))
		expect(t, w.send(agent(2)), "new_prompt", messageTokens)
		// Both end on the same stock message.
		expect(t, w.send(agent(3).with(func(p *prompt) { p.messages[4] = agent(2).messages[4] })), "new_prompt", messageTokens)
		// Another question after the same examples.
		expect(t, w.send(agent(3).with(func(p *prompt) { p.messages[4].text = prose(9, 1500) })), "new_prompt", 375)
		// The same tools under other instructions.
		expect(t, w.send(agent(4).with(func(p *prompt) { p.system = prose(2, 6000) })), "new_prompt", agentTokens-map[bool]int{false: toolTokens}[w.systemFirst])
		expect(t, w.send(prompt{model: "other", system: prose(3, 2000), messages: agent(5).messages}), "new_prompt", 500+messageTokens)
	})
}

func TestStockInstructionsAfterAnotherQuestionAreANewPrompt(t *testing.T) {
	w := newWorld(t, wire.Messages)
	session := func(seed uint64) prompt {
		return agent(seed).with(func(p *prompt) { p.messages = []message{p.messages[0], {role: "system", text: prose(4, 9000)}} })
	}
	w.send(session(1))
	expect(t, w.send(session(2)), "new_prompt", 2625)

	// Nor would they have been reused had the system prompt stayed the same.
	expect(t, w.send(session(3).with(func(p *prompt) { p.system = "Be brief.\n" + p.system })), "diverged system", systemTokens)
}

func TestTheIdsOfItemsAreNoPartOfThePrompt(t *testing.T) {
	w := newWorld(t, wire.Responses)
	session := func(id, firstLine string) *stats.Miss {
		body, _ := json.Marshal(obj{"input": []obj{
			{"type": "message", "id": "msg_a" + id, "role": "developer", "content": firstLine + prose(1, 4000)},
			{"type": "reasoning", "id": "rs_a" + id, "summary": []obj{}},
			{"type": "function_call", "id": "fc_a" + id, "call_id": "c", "name": "f", "arguments": "{}"},
		}})
		return w.counted(body, 1000, 0)
	}
	session("1", "")
	expect(t, session("2", ""), "evicted", 1000)
	expect(t, session("3", "Be brief.\n"), "diverged system", 1000)
}

func TestNoUnrelatedConversationIsEverBlamedOnAnother(t *testing.T) {
	w, random := newWorld(t, wire.Chat), rand.New(rand.NewPCG(1, 2))
	for seed := range uint64(150) {
		p := prompt{model: "m", system: prose(random.Uint64N(3), 3000)}
		for i := range 1 + 2*random.Uint64N(4) {
			p.messages = append(p.messages, message{role: []string{"user", "assistant"}[i%2], text: prose(1000+10*seed+i, 40+random.IntN(3000))})
		}
		if miss := w.send(p); miss != nil && miss.Cause != stats.NewPrompt {
			t.Fatalf("conversation %d: %+v", seed, miss)
		}
	}
}

func TestOtherFiguresAreNoCounter(t *testing.T) {
	w := newWorld(t, wire.Chat)
	table := func(seed uint64) prompt {
		p, random := prompt{model: "m", messages: []message{{role: "user", text: "Add these up."}}}, rand.New(rand.NewPCG(seed, 0))
		for range 200 {
			p.system += fmt.Sprintf("%d,%d\n", random.IntN(1e6), random.IntN(1e6))
		}
		return p
	}
	w.send(table(1))
	expect(t, w.send(table(2)), "new_prompt", 690)
}

func TestAnUnchangedPromptThatWasNotReusedSaysWhatHappenedToTheEngine(t *testing.T) {
	for want, happen := range map[string]func(*world){
		"evicted":       func(*world) {},
		"restarted":     func(w *world) { w.Run = "2" },
		"model_changed": func(w *world) { w.Run, w.Fingerprint = "2", "g" },
		"other_backend": func(w *world) { w.Backend, w.Run = "c", "2" },
	} {
		onEachAPI(t, want, func(t *testing.T, w *world) {
			w.send(agent(1))
			happen(w)
			w.memory = nil
			expect(t, w.send(agent(1).nextTurn()), want, agentTokens)
		})
	}
}

func TestAPartialLossCostsOnlyWhatWasLost(t *testing.T) {
	w := newWorld(t, wire.Chat)
	w.counted(agent(1).body(wire.Chat), 6000, 0)
	expect(t, w.counted(agent(1).nextTurn().body(wire.Chat), 6400, 5888), "none", 0) // whole blocks of 128
	expect(t, w.counted(agent(1).nextTurn().nextTurn().body(wire.Chat), 6800, 4000), "evicted", 2400)
	expect(t, w.counted(agent(2).body(wire.Chat), 6000, 0), "evicted", toolTokens+systemTokens)
	expect(t, w.counted(agent(3).body(wire.Chat), 6000, -1), "none", 0)
}

func TestDenseTextAfterASharedBeginningIsNoEviction(t *testing.T) {
	w := newWorld(t, wire.Chat)
	w.counted(agent(1).body(wire.Chat), 6000, 0)
	expect(t, w.counted(agent(2).body(wire.Chat), 20000, toolTokens+systemTokens), "new_prompt", 20000-toolTokens-systemTokens)
}

func TestAnotherModelNameOrTemplateOptionIsNamed(t *testing.T) {
	onEachAPI(t, "", func(t *testing.T, w *world) {
		w.send(agent(1))
		expect(t, w.send(agent(1).nextTurn().with(func(p *prompt) { p.model = "n" })), "model_changed", agentTokens)
		expect(t, w.send(agent(1).with(func(p *prompt) { p.extra = obj{"reasoning_effort": "low"} })), "diverged options", agentTokens)
	})
}

func TestADifferenceThatTheEngineOverlooksIsNoMiss(t *testing.T) {
	w := newWorld(t, wire.Messages)
	w.send(agent(1))
	next := agent(1).nextTurn()
	expect(t, w.sendRaw(next.with(func(p *prompt) { p.model = "alias" }).body(w.format), w.render(next)), "none", 0)
}

func TestOtherTenantsAndSaltsAreNeverCompared(t *testing.T) {
	w := newWorld(t, wire.Chat)
	w.send(agent(1))
	expect(t, w.send(agent(1).with(func(p *prompt) { p.extra = obj{"cache_salt": "x"} })), "new_prompt", agentTokens)
	w.Tenant = "other"
	expect(t, w.send(agent(1).with(func(p *prompt) { slices.Reverse(p.tools) })), "new_prompt", agentTokens)
}

func TestTextCompletionsThatGrowAreNoMiss(t *testing.T) {
	w := newWorld(t, wire.Completions)
	complete := func(text string) *stats.Miss {
		body, _ := json.Marshal(obj{"prompt": text})
		return w.sendRaw(body, text)
	}
	expect(t, complete(prose(1, 5000)), "new_prompt", 1250)
	expect(t, complete(prose(1, 7000)), "none", 0)
	w.memory = nil
	expect(t, complete(prose(1, 7000)), "evicted", 1750)
}

func TestAReasonSurvivesARestartAndItsNoteHoldsNoText(t *testing.T) {
	w := newWorld(t, wire.Chat)
	dated := func(day string) prompt {
		return agent(1).with(func(p *prompt) { p.tools, p.system = nil, "Day "+day+". "+p.system })
	}
	w.send(dated("1"))
	w.store.Close()
	w.open()
	note := w.store.History().Latest(1)[0].Note
	if len(note) > 220 || bytes.Contains(note, []byte("engine")) {
		t.Errorf("a note of %d bytes: %q", len(note), note)
	}
	w.memory, w.Run = nil, "2"
	expect(t, w.send(dated("2")), "diverged system date_or_counter drop_lines", systemTokens+messageTokens)
}

func TestTheStabiliserThatIsNamedEndsTheMiss(t *testing.T) {
	onEachAPI(t, "", func(t *testing.T, w *world) {
		w.stabilise = wire.Stabilisers{DropBillingHeader: true, DropLines: []string{"Time:"}, SortTools: true}
		for turn, p := 0, agent(1); turn < 3; turn, p = turn+1, p.nextTurn() {
			body := p.with(func(p *prompt) {
				p.system = fmt.Sprintf("x-anthropic-billing-header: cch=%d;\nTime: %d\n%s", turn, turn, p.system)
				p.tools[0], p.tools[turn] = p.tools[turn], p.tools[0]
			}).body(w.format)
			w.memory = nil // so that only a prompt with the very same hashes is called evicted
			if miss := w.sendRaw(body, w.render(p)); turn > 0 && miss.Cause != stats.Evicted {
				t.Errorf("turn %d: %+v", turn, miss)
			}
		}
	})
}

func FuzzNoNoteOrBodyBreaksADiagnosis(f *testing.F) {
	small := prompt{system: "Day 1.", tools: []uint64{1}, messages: []message{{"user", "a", ""}, {"assistant", "b", "c"}, {"user", "d", ""}}}
	for i, format := range wire.Formats {
		r, _ := format.Parse(small.body(format), "")
		f.Add(small.nextTurn().body(format), newOutline(r, nil).encode(), uint8(i), uint8(2), uint16(100))
	}
	history := newWorld(f, wire.Chat).store.History()
	f.Fuzz(func(t *testing.T, body, note []byte, api, shared uint8, cached uint16) {
		r, err := wire.Formats[int(api)%len(wire.Formats)].Parse(body, "")
		if err != nil {
			return
		}
		earlier := &cache.PrefixRecord{Note: note, Hashes: make([]cache.PrefixHash, cmp.Or(cached%8, 1))}
		before := slices.Repeat([]*cache.PrefixRecord{earlier}, min(int(shared), len(r.Hashes)))
		found := Diagnose(history, Served{r, time.Now(), before, nil, &cache.PrefixRecord{}, 1000, int(cached)}, make([]int32, cached%1000), Storage{})
		written, miss := found.Note, found.Miss
		if twice := found.Twice.Tokens; twice < 0 || twice > max(0, 1000-int(cached)) {
			t.Errorf("%d tokens twice", twice)
		}
		if o := decode(written); o == nil || len(o.parts) != len(r.Parts) || miss != nil && (miss.Tokens <= 0 || miss.Tokens > 1000-int(cached)) {
			t.Errorf("note %x, miss %+v", written, miss)
		}
	})
}

// BenchmarkDiagnose sets the cost of a diagnosis beside that of parsing the same 64 KB prompt.
func BenchmarkDiagnose(b *testing.B) {
	w := newWorld(b, wire.Chat)
	for seed := range uint64(searched) {
		w.counted(agent(seed).body(wire.Chat), 6000, 0)
	}
	long := agent(1).with(func(p *prompt) { p.messages[4].text = prose(5, 42000) })
	w.counted(long.body(wire.Chat), 16000, 0)
	b.Run("parse", func(b *testing.B) {
		for body := long.body(wire.Chat); b.Loop(); {
			_, _ = wire.Chat.Parse(body, "")
		}
	})
	for name, p := range map[string]prompt{"next turn": long.nextTurn(), "nothing shared": long.with(func(p *prompt) { p.model = "n" })} {
		r, _ := wire.Chat.Parse(p.body(wire.Chat), "")
		history := w.store.History()
		served := Served{r, time.Now(), history.Last(r.Hashes), nil, &w.PrefixRecord, 16400, 16000}
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				Diagnose(history, served, nil, Storage{})
			}
		})
	}
}
