package miss

import (
	"cmp"
	"slices"

	"rekindle/proxy/stats"
	"rekindle/proxy/wire"
)

// kinship is how a prompt stands to an earlier one that it is a version of.
type kinship struct {
	earlier *outline
	first   int  // the first part that differs
	reach   int  // this many leading parts would have been reused but for the differences
	whole   bool // they include the earlier prompt's last
	stats.Reason
}

// compare returns nil if the prompts are unrelated, or share no more than a beginning.
func compare(now, earlier *outline) *kinship {
	k := &kinship{earlier: earlier}
	for k.first < min(len(now.parts), len(earlier.parts)) && now.parts[k.first].exact == earlier.parts[k.first].exact {
		k.first++
	}
	k.reach, k.whole = k.first, k.first == len(earlier.parts)
	after, before := now.parts[k.first:], earlier.parts[k.first:]
	differs := len(after) > 0 && len(before) > 0
	if differs {
		k.Pattern, k.Stabiliser = pattern(after, before)
		k.follow(now)
	}
	switch {
	case now.model != earlier.model || now.options != earlier.options:
		// Much less than that is a stock opening, which any two prompts may have.
		if 2*size(now.parts[:k.reach]) < min(size(now.parts), size(earlier.parts)) {
			return nil
		}
		k.Reason = (stats.Reason{Cause: stats.ModelChanged})
		if now.model == earlier.model {
			k.Reason = stats.Reason{Cause: stats.Diverged, At: stats.InOptions}
		}
	case !differs || k.reach == k.first:
		return nil
	case after[0].role == wire.ToolsRole || before[0].role == wire.ToolsRole:
		k.Cause, k.At = stats.Diverged, stats.InTools
	case !slices.ContainsFunc(now.parts[:k.first+1], func(p part) bool { return !p.instructs() }):
		k.Cause, k.At = stats.Diverged, stats.InSystem
	default:
		k.Cause, k.At = stats.Diverged, stats.InMessage
	}
	return k
}

// closerThan prefers the kinship that explains more of the prompt and then, of equals, the one that says more.
func (k *kinship) closerThan(other *kinship) bool {
	detail := func(k *kinship) int {
		switch {
		case k.Pattern != "":
			return 2
		case k.Cause == stats.Diverged:
			return 1
		}
		return 0
	}
	return other == nil || cmp.Or(k.reach-other.reach, detail(k)-detail(other)) > 0
}

// tellingAnswer is the length in bytes from which two chats that have the same answer are one conversation.
const tellingAnswer = 200

// follow extends reach over the parts that come again after the first difference.
func (k *kinship) follow(now *outline) {
	after, before := now.parts[k.first:], k.earlier.parts[k.first:]
	place := make(map[uint32]int, len(before))
	for i, p := range before {
		place[p.loose] = i + 1
	}
	delete(place, 0)

	// run is how many parts match from the difference on, with no gap.
	matched, last, run, whole := 0, 0, 0, false
	answered := slices.ContainsFunc(now.parts[:k.first], isAnswer)
	otherTalk := !after[0].instructs() && !before[0].instructs()
	for i := range after {
		p := &after[i]
		at := place[p.loose]
		otherTalk = otherTalk || at == 0 && p.loose != 0 && !p.instructs()
		if at == 0 && p.instructs() && i < len(before) && p.role == before[i].role && (p.sameButForDates(&before[i]) || p.likeness.resembles(&before[i].likeness)) {
			at = i + 1
		}
		// Instructions that follow another first question are a client's stock, and no sign of the same conversation.
		if at == 0 || p.instructs() && otherTalk {
			continue
		}
		matched, last = matched+p.bytes, i+1
		answered = answered || isAnswer(*p) && p.bytes >= tellingAnswer && !after[0].instructs()
		if run == i {
			run++
		}
		whole = at == len(before) && (i+1 >= len(before) || !repeats(after[i+1:], p.loose))
		if whole {
			break
		}
	}
	switch {
	case matched > 0 && 2*matched >= min(size(after), size(before)):
		k.reach, k.whole = k.first+last, whole
	case answered && len(before) > 1: // the same conversation, with its history rewritten
		k.reach, k.whole = k.first+max(last, 1), whole
	case after[0].instructs(): // another conversation, under the same instructions
		k.reach = k.first + run
	}
}

func isAnswer(p part) bool { return p.role == wire.AssistantRole }

func repeats(parts []part, loose uint32) bool {
	return slices.ContainsFunc(parts, func(p part) bool { return p.loose == loose })
}

// pattern names the difference between two prompts that begin with differing parts.
func pattern(now, earlier []part) (stats.Pattern, stats.Stabiliser) {
	p, old := &now[0], &earlier[0]
	if p.instructs() && p.role == old.role {
		switch tools := p.role == wire.ToolsRole; {
		case tools && p.stable == old.stable:
			return stats.ReorderedTools, stats.SortTools
		case tools && p.loose == old.loose: // keys within a schema, which sorting leaves alone
			return stats.ReorderedTools, ""
		case p.billing != old.billing:
			return stats.BillingHeader, stats.DropBillingHeader
		case p.loose == old.loose && p.paths != old.paths:
			return stats.Path, ""
		case p.loose == old.loose:
			return stats.DateOrCounter, stats.DropLines
		case p.sameButForDates(old): // drop_lines knows the words of few languages
			return stats.DateOrCounter, ""
		case !tools && p.likeness == old.likeness: // its sentences in another order
			return stats.KnownText, ""
		}
		return "", ""
	}
	switch at := slices.IndexFunc(earlier, func(e part) bool { return e.loose == p.loose }); {
	case at < 0 || p.loose == 0 || old.instructs():
	case old.reasoning && !slices.ContainsFunc(earlier[:at], func(e part) bool { return e.loose != 0 }):
		return stats.ReasoningStripped, ""
	case at > 0 && old.loose != 0 && old.role == p.role && !slices.ContainsFunc(earlier[:at], isAnswer) && repeats(now, old.loose):
		return stats.KnownText, ""
	case at > 0:
		return stats.HistoryTrimmed, ""
	}
	return "", ""
}

func size(parts []part) (bytes int) {
	for i := range parts {
		bytes += parts[i].bytes
	}
	return bytes
}
