package stats

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"
)

// Cause says why tokens had to be computed.
type Cause string

// The causes. docs/misses.md explains each.
const (
	NewPrompt    Cause = "new_prompt"
	Evicted      Cause = "evicted"
	Restarted    Cause = "restarted"
	OtherBackend Cause = "other_backend"
	ModelChanged Cause = "model_changed"
	Diverged     Cause = "diverged"
	NotSaved     Cause = "not_saved"
	NoSnapshot   Cause = "no_snapshot"
	Remainder    Cause = "remainder"
	ReuseOff     Cause = "reuse_off"

	// Concurrent is a reason for tokens that were prefilled twice, and never for a miss.
	Concurrent Cause = "concurrent"
)

// Place says where a prompt diverged from an earlier one.
type Place string

// The places.
const (
	InOptions  Place = "options"
	InTools    Place = "tools"
	InSystem   Place = "system"
	InMessage  Place = "message"
	InTemplate Place = "template"
)

// Pattern is a known way in which clients change a prompt, or what else is known of a loss.
type Pattern string

// The patterns.
const (
	BillingHeader     Pattern = "billing_header"
	DateOrCounter     Pattern = "date_or_counter"
	ReorderedTools    Pattern = "reordered_tools"
	ReasoningStripped Pattern = "reasoning_stripped"
	HistoryTrimmed    Pattern = "history_trimmed"
	Path              Pattern = "path"
	KnownText         Pattern = "known_text"

	NothingSaved Pattern = "nothing_saved"
	QuotaFull    Pattern = "quota_full"
	StoreFull    Pattern = "store_full"
	DiskFull     Pattern = "disk_full"
	DailyWrites  Pattern = "daily_writes"
	SaveFailed   Pattern = "save_failed"
	AnotherDay   Pattern = "another_day"
)

// Stabiliser is a key of the config's [stabilise] table.
type Stabiliser string

// The stabilisers.
const (
	DropBillingHeader Stabiliser = "drop_billing_header"
	DropLines         Stabiliser = "drop_lines"
	SortTools         Stabiliser = "sort_tools"
)

// Reason is a kind of miss. There are few, so they can be counted one by one.
type Reason struct {
	Cause      Cause      `json:"cause"`
	At         Place      `json:"at,omitempty"`
	Pattern    Pattern    `json:"pattern,omitempty"`
	Stabiliser Stabiliser `json:"stabiliser,omitempty"` // that would help
}

// Miss says why a request's prompt, or a part of it, was computed, and what that cost.
type Miss struct {
	Reason
	Message *int    `json:"message,omitempty"` // the index in the request's own list
	Tokens  int     `json:"tokens"`
	Millis  float64 `json:"ms"` // 0 if there was nothing to measure it by
	Summary string  `json:"summary"`
	Change  string  `json:"change,omitempty"` // how the model has changed, as in "KV type f16 → q8_0"
}

var words = map[any]string{
	NewPrompt: "new prompt", Evicted: "evicted", Restarted: "lost in a restart", OtherBackend: "cached on another backend",
	ModelChanged: "model changed", Diverged: "diverged", Remainder: "too short to reuse", Concurrent: "sent twice at once",
	NotSaved: "not saved", NoSnapshot: "no snapshot stood there; one does now", ReuseOff: "the request turned reuse off",
	KnownText: ": known text came after a change", DiskFull: ": the disk is full", DailyWrites: ": max_daily_writes was reached", SaveFailed: ": its save failed",
	InOptions: " in the template options", InTools: " in the tools", InSystem: " in the system prompt", InMessage: " in the messages",
	InTemplate:    " in the chat template",
	BillingHeader: ": billing header", DateOrCounter: ": a date or counter", ReorderedTools: ": reordered",
	ReasoningStripped: ": reasoning stripped", HistoryTrimmed: ": history trimmed", Path: ": a path",
	StoreFull: ": the store is full", QuotaFull: ": little quota left", AnotherDay: ", or the chat template prints the date",
}

func (r Reason) summary(message *int) string {
	place := words[r.At]
	if r.At == InMessage && message != nil {
		place = fmt.Sprintf(" at message %d", *message)
	}
	return words[r.Cause] + place + words[r.Pattern]
}

func (r Reason) advice() string {
	switch {
	case r.Stabiliser == DropLines:
		return "Move it to the end of the last message, or name its line in drop_lines under [stabilise]."
	case r.Stabiliser != "":
		return "Set " + string(r.Stabiliser) + " = true under [stabilise]."
	case r.Pattern == DateOrCounter:
		return "Move it to the end of the last message."
	case r.Pattern == KnownText:
		return "An engine reuses a prompt only up to its first change. Put the text that repeats first, always in one order, and a time or a question last."
	case r.Pattern == ReorderedTools:
		return "Have the client write each schema's keys in a fixed order."
	case r.Pattern == ReasoningStripped:
		return "Have the client, and the chat template, keep earlier reasoning."
	case r.Pattern == HistoryTrimmed:
		return "Trim history seldom and in large steps."
	case r.Pattern == Path:
		return "Move the path to the end of the last message. For a coding agent, `rekindle launch` does that."
	case r.At == InTemplate:
		return "The same messages gave other tokens. If the template prints the date, give it a fixed one."
	case r.Pattern == NothingSaved:
		return "The backend saved no KV, or the request asked for that. rekindle doctor says why."
	case r.Pattern == QuotaFull:
		return "Raise the tenant's quota, or keep the prompt with rekindle cache warm --pin."
	case r.Pattern == AnotherDay:
		return "It was last sent on another day. If the template prints the date, give it a fixed one; if not, check max_size."
	case r.Pattern == StoreFull:
		return "Raise cache.max_size, or keep the prompt with rekindle cache warm --pin."
	case r.Pattern == DiskFull:
		return "Free some space on the cache's disk, lower cache.min_free, or move cache.dir."
	case r.Pattern == DailyWrites:
		return "Raise cache.max_daily_writes, or keep the prompt with rekindle cache warm --pin."
	case r.Pattern == SaveFailed:
		return "The store was busy for too long, or could not write. The log says which; run rekindle doctor."
	case r.At == InOptions:
		return "Send the same template options, such as reasoning_effort, on every turn."
	case r.At == InTools:
		return "Send the same tools on every turn, and add new ones at the end."
	case r.At == InSystem:
		return "Keep the system prompt the same, and put what changes at the end of the last message."
	case r.Cause == Diverged:
		return "Add to a conversation's end, and leave its earlier messages as they were."
	case r.Cause == NoSnapshot:
		return "This model resumes only at a snapshot, and the next prompt that parts here will find one. To have it from the start, put the shared text in the system prompt."
	case r.Cause == ReuseOff:
		return "Have the client leave out cache_prompt: false."
	case r.Cause == Remainder:
		return "Nothing to fix: engines reuse whole blocks of up to 128 tokens, and so few are about as quick to compute as to load."
	case r.Cause == Concurrent:
		return "Send one request with the shared beginning first, or store it with rekindle cache warm."
	case r.Cause == OtherBackend:
		return "Give the replicas one model file and the same KV settings, so that each can restore the others' KV."
	case r.Cause == ModelChanged:
		return "KV fits only the model and the settings that made it. Send one model name throughout; after a change that you meant, each prompt is computed once."
	case r.Cause == NewPrompt:
		return "Nothing to fix, unless the text is known beforehand: rekindle cache warm then computes it ahead."
	case r.Cause == Evicted:
		return "The engine let it go, and the store had no copy to resume from, or computing was quicker. Look for dropped saves, and run rekindle doctor."
	case r.Cause == Restarted:
		return "Stop rekindle before its engine, so that the last saves finish. If they did, run rekindle doctor."
	}
	return ""
}

// MissTotals are the sums over the misses with one reason.
type MissTotals struct {
	Reason
	Count   int64   `json:"count"`
	Tokens  int64   `json:"tokens"`
	Millis  float64 `json:"ms"`
	Summary string  `json:"summary,omitempty"`
	Advice  string  `json:"advice,omitempty"`
}

type missTotals []MissTotals

func (ms *missTotals) add(o MissTotals) {
	i := slices.IndexFunc(*ms, func(m MissTotals) bool { return m.Reason == o.Reason })
	if i < 0 {
		*ms = append(*ms, o)
		return
	}
	m := &(*ms)[i]
	m.Count, m.Tokens, m.Millis = m.Count+o.Count, m.Tokens+o.Tokens, m.Millis+o.Millis
}

// described puts the costliest first.
func (ms missTotals) described() []MissTotals {
	rows := append([]MissTotals{}, ms...)
	for i := range rows {
		m := &rows[i]
		m.Summary, m.Advice, m.Millis = m.summary(nil), m.advice(), math.Round(m.Millis)
	}
	slices.SortFunc(rows, func(a, b MissTotals) int {
		return cmp.Or(cmp.Compare(b.Tokens, a.Tokens), strings.Compare(a.Summary, b.Summary))
	})
	return rows
}
