package miss

import (
	"encoding/hex"
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	"rekindle/proxy/stats"
	"rekindle/proxy/wire"
)

func (w *world) expectTwice(cause stats.Cause, tokens int) {
	w.t.Helper()
	if w.twice.Cause != cause || w.twice.Tokens != tokens {
		w.t.Errorf("prefilled twice: %d tokens for %q, want %d for %q", w.twice.Tokens, w.twice.Cause, tokens, cause)
	}
}

func TestWhatWasPrefilledTwiceIsCountedToTheToken(t *testing.T) {
	w, first := newWorld(t, wire.Chat), agent(1).body(wire.Chat)
	w.counted(first, 6000, 0)
	w.expectTwice("", 0)
	w.counted(first, 6000, 5999) // no engine can answer without computing the last
	w.expectTwice("", 0)
	w.counted(first, 6000, 5888)
	w.expectTwice(stats.Remainder, 111)
	w.counted(agent(1).nextTurn().body(wire.Chat), 6400, 6090) // the answer was reused too
	w.expectTwice("", 0)
	w.counted(first, 6000, 4000)
	w.expectTwice(stats.Evicted, 1999)
	w.Run = "2"
	w.counted(agent(1).nextTurn().body(wire.Chat), 6400, 0)
	w.expectTwice(stats.Restarted, 6400-1)
	w.Fingerprint = "other weights"
	w.counted(first, 6000, 0)
	w.expectTwice("", 0)
}

func TestAShortPromptCountsTooAndIsBlamedOnARestartOnlyIfNothingIsSaved(t *testing.T) {
	w, short := newWorld(t, wire.Chat), prompt{messages: []message{{role: "user", text: "Hello"}}}.body(wire.Chat)
	w.counted(short, 20, 0)
	w.Run = "2"
	w.counted(short, 20, 0)
	w.expectTwice(stats.Remainder, 19)
	w.Run, w.storage.Off = "3", true
	w.counted(short, 20, 0)
	w.expectTwice(stats.Restarted, 19)
}

// The world knows the truth: the longest beginning that a prompt shares with any earlier one.
func TestPrefilledTwiceFollowsTheTruthThroughRestarts(t *testing.T) {
	for tellsTokens, percent := range map[bool]int{true: 1, false: 10} {
		w, random := newWorld(t, wire.Chat), rand.New(rand.NewPCG(3, 4))
		w.tellsTokens = tellsTokens
		var sent []string
		var chats []prompt
		counted, truth := 0, 0
		for step := range 30 {
			if len(chats) == 0 || random.IntN(4) == 0 {
				chats = append(chats, agent(uint64(10+step)))
			}
			p := &chats[random.IntN(len(chats))]
			*p = p.nextTurn()
			if random.IntN(5) == 0 {
				w.memory, w.Run = nil, fmt.Sprint(step)
			}
			text := w.render(*p)
			truth += (longestShared(sent, text) - longestShared(w.memory, text)) / 4
			w.send(*p)
			sent, counted = append(sent, text), counted+w.twice.Tokens
		}
		if off := max(counted-truth, truth-counted); truth == 0 || 100*off > percent*truth {
			t.Errorf("with tokens %v: counted %d, but the truth is %d", tellsTokens, counted, truth)
		}
	}
}

func TestABeginningThatTwoRequestsComputeAtOnceCountsOnce(t *testing.T) {
	w := newWorld(t, wire.Chat)
	a, b := w.begin(agent(1).body(wire.Chat)), w.begin(agent(1).body(wire.Chat))
	a(6000, 0)
	w.expectTwice("", 0)
	b(6000, 0)
	w.expectTwice(stats.Concurrent, 5999)

	// The one that ends first had it from the other.
	other := agent(2).with(func(p *prompt) { p.model = "n" }).body(wire.Chat)
	a, b = w.begin(other), w.begin(other)
	a(6000, 5999)
	b(6000, 0)
	w.expectTwice("", 0)
}

func TestADateThatTheTemplatePrintsIsNotBlamedOnARestart(t *testing.T) {
	for name, c := range map[string]struct {
		next   prompt
		tokens int
	}{"repeat": {agent(1), agentTokens}, "next turn": {agent(1).nextTurn(), agentTokens}, "another conversation": {agent(2), toolTokens + systemTokens}} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, wire.Chat)
			w.tellsTokens, w.opening = true, "Today: 28 Dec"
			w.send(agent(1))
			w.Run, w.daysLater, w.opening = "2", 1, "Today: 29 Dec"
			expect(t, w.send(c.next), "diverged template", c.tokens)
			w.expectTwice("", 0)
		})
	}
}

func TestWithoutTokensALossOvernightNamesBothCauses(t *testing.T) {
	for want, tellsTokens := range map[string]bool{"restarted another_day": false, "restarted": true} {
		w := newWorld(t, wire.Chat)
		w.tellsTokens = tellsTokens
		w.send(agent(1))
		w.Run, w.daysLater, w.memory = "2", 1, nil
		expect(t, w.send(agent(1).nextTurn()), want, agentTokens)
	}
}

func TestTheSameRequestWithAnotherCountOfTokensWasPrintedOtherwise(t *testing.T) {
	w := newWorld(t, wire.Chat)
	w.counted(agent(1).body(wire.Chat), 6000, 0)
	expect(t, w.counted(agent(1).body(wire.Chat), 6001, 20), "diverged template", 5980)
	w.expectTwice("", 0)
}

func TestATurnWhoseTokensAreUnknownKeepsThoseThatItReused(t *testing.T) {
	w := newWorld(t, wire.Chat)
	w.tellsTokens = true
	w.send(agent(1))
	w.tellsTokens = false
	w.send(agent(1).nextTurn())
	w.tellsTokens, w.opening = true, "Another day"
	expect(t, w.send(agent(1).nextTurn().nextTurn()), "diverged template", agentTokens+330)
}

func TestReasoningThatTheTemplateDropsWasNotPrefilledTwice(t *testing.T) {
	for _, tellsTokens := range []bool{false, true} {
		w := newWorld(t, wire.Chat)
		w.dropsOldThought, w.tellsTokens = true, tellsTokens
		working := agent(1).with(func(p *prompt) { p.messages[2].role, p.messages[4].role = "tool", "tool" })
		w.send(working)
		expect(t, w.send(working.nextTurn()), "diverged message reasoning_stripped", 1910)
		w.expectTwice("", 0)
	}
}

func TestALossSaysWhatIsKnownOfTheStore(t *testing.T) {
	for want, storage := range map[string]Storage{"evicted nothing_saved": {Off: true}, "evicted quota_full": {QuotaFull: true}} {
		w := newWorld(t, wire.Chat)
		w.send(agent(1))
		w.memory, w.storage = nil, storage
		expect(t, w.send(agent(1)), want, agentTokens)
	}
}

func TestWhatTheStoreEvictedIsNotBlamedOnARestart(t *testing.T) {
	w := newWorld(t, wire.Chat)
	w.send(agent(1))
	w.memory, w.Run, w.storage.Evicted = nil, "2", true
	expect(t, w.send(agent(2)), "evicted store_full", toolTokens+systemTokens)
}

func TestANoteOfTheFirstReleaseIsStillRead(t *testing.T) {
	// The header with a count of 700 tokens, a system prompt of 2,000 bytes, and a message of 800.
	note, _ := hex.DecodeString("01" + strings.Repeat("00", 12) + "bc020000" + strings.Repeat("00", 20) +
		fmt.Sprintf("%02x", byte(wire.SystemRole)) + "d0070000" + strings.Repeat("11", 8+56) +
		fmt.Sprintf("%02x", byte(wire.UserRole)) + "20030000" + strings.Repeat("22", 8))
	if o := decode(note); o == nil || o.tokens != 700 || len(o.parts) != 2 || size(o.parts) != 2800 {
		t.Errorf("got %+v", o)
	}
}
