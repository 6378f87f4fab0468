// Why tokens were computed: first those that were prefilled twice, and then prompts that had changed or were new.

import { bar, byId, el, show } from "./dom.js";
import { capital, dotted, duration, plural } from "./format.js";

export const avoidable = (miss) => miss.cause !== "new_prompt";

export const cost = (miss) => dotted(plural(miss.tokens, "token"), miss.ms > 0 && duration(miss.ms));

export const sameReason = (a, b) => a.cause === b.cause && a.at === b.at && a.pattern === b.pattern;

export function drawMisses({ misses, reuse }) {
  const twice = reuse.by_reason.map((reason) => ({ ...misses.find((miss) => sameReason(miss, reason)), ...reason }));
  const others = misses.filter((miss) => !twice.some((reason) => sameReason(miss, reason)));
  const most = Math.max(...[...twice, ...others].map((miss) => miss.tokens));
  const row = (miss) => el("li", el("h4", capital(miss.summary)), bar([avoidable(miss) ? "wait" : "unknown", miss.tokens / most]),
    el("p.note", dotted(miss.count && plural(miss.count, "request"), cost(miss))), miss.advice && el("p.advice", miss.advice));
  const group = (title, rows) => rows.length > 0 && [el("h3", title), el("ul", rows.map(row))];
  show(byId("misses"),
    group("Prefilled twice", twice),
    group("Could have been reused", others.filter(avoidable)),
    group([...twice, ...others].some(avoidable) ? "Other misses" : "Nothing was prefilled twice", others.filter((miss) => !avoidable(miss))),
    twice.length + others.length === 0 && el("p.note", "No misses to explain."));
}
