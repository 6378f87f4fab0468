// The table of running and finished requests.

import { byId, el, show, withAttributes } from "./dom.js";
import { finished, rowName, rowOf, total } from "./figures.js";
import { capital, count, dotted, duration, when } from "./format.js";
import { avoidable, cost } from "./misses.js";
import { modelLabel } from "./names.js";

const few = 10;
let showAll = false;
let pressed = false;
let opened = null; // the row whose details are open

// A click is lost if its row is replaced or moved between press and release, so the table stands still until then.
export function setPressed(is) {
  pressed = is;
}

// holdRow keeps a row in the table while its details are open, however many come after it.
export function holdRow(id) {
  opened = id;
}

const focusRow = (id) => (document.querySelector(`tr[data-id="${CSS.escape(id)}"] button`) ?? document.querySelector("#requests tbody button"))?.focus({ preventScroll: true });

// releaseRow gives that row the focus. The browser cannot, since the row has been drawn anew meanwhile.
export function releaseRow() {
  if (opened) focusRow(opened);
  opened = null;
}

export function toggleAllRequests() {
  showAll = !showAll;
}

export function phase(r) {
  if (r.phase === "waiting") return "Waiting for the engine, or for a restore";
  if (r.phase === "answering") return "Answering";
  return r.stream ? "Prefilling; no token yet" : "Prefilling or answering; not streamed";
}

// badge puts how a request ended, unless that was well, in the place of its state.
export function badge(r) {
  const kind = r.phase ? "running" : r.outcome === "ok" ? rowOf(r) : r.outcome;
  return [el(`span.state.${kind}`, rowName(kind)), r.outcome === "ok" && r.source !== "none" && el("span.note", ` ${r.source}`)];
}

function reason({ miss, outcome, status, error }) {
  if (outcome === "failed") return el("span.bad.clipped", dotted(status === 200 ? "In mid-stream" : `Status ${status}`, error));
  return miss && [el(avoidable(miss) ? "b" : "span", capital(miss.summary)), " ", el("span.note", cost(miss))];
}

// The whole row opens the details. Its button is for the keyboard.
const row = (r, name, ...cells) => withAttributes(el("tr",
  el("td.time", withAttributes(el("button.link", when(r.time)), { "aria-haspopup": "dialog" })),
  el("td.kind", badge(r)),
  el("td.model", modelLabel(name, r.model), " ", r.tenant && el("bdi.tenant", r.tenant)),
  cells), { "data-id": r.id });

const runningRow = (r, name) => row(r, name,
  el("td.number.tokens"), el("td.number.ttft"), el("td.reason", el("b", `${duration(r.elapsed_ms)} so far`), " ", el("span.note", phase(r))));

function firstToken(r) {
  if (r.ttft_ms > 0) return duration(r.ttft_ms);
  return r.outcome === "ok" ? el("span.note", `not timed; ${duration(r.total_ms)} in all`) : "–";
}

// A narrow screen has no room for the table's heading, and shows these labels in the cells.
const labelled = (cell, label) => withAttributes(cell, { "data-label": label });

const finishedRow = (r, name) => row(r, name,
  labelled(el("td.number.tokens", r.prompt_tokens > 0 ? [r.state === "unknown" ? "?" : count(r.cached_tokens), el("span.note", ` / ${count(r.prompt_tokens)}`)] : "–"), "Cached"),
  labelled(el("td.number.ttft", firstToken(r)), "First token"),
  el("td.reason", reason(r)));

export function drawRequests(stats, name, stale) {
  if (pressed) return;
  const [running, ended] = [stale ? [] : stats.running, finished(stats)];
  const focused = document.activeElement.closest("tr")?.dataset.id;
  const limited = (rows) => rows.filter((r, i) => showAll || i < few || r.id === focused || r.id === opened);
  show(byId("running"), limited(running).map((r) => runningRow(r, name)));
  show(byId("recent"), limited(ended).map((r) => finishedRow(r, name)));
  if (focused) focusRow(focused);

  const tally = (n, word) => n > 0 && `${count(n)} ${word}`;
  show(byId("counts"), dotted(tally(running.length, "running"), tally(total(stats, "count"), "in all"),
    tally(total(stats, "failed"), "failed"), tally(total(stats, "cancelled"), "cancelled")) || "No requests yet");
  byId("more").hidden = Math.max(running.length, ended.length) <= few;
  show(byId("more"), showAll ? "Show fewer" : `Show all ${running.length + ended.length}`);
}
