// The dialog with all that is known of one request.

import { byId, el, show } from "./dom.js";
import { finished } from "./figures.js";
import { capital, count, duration } from "./format.js";
import { cost, sameReason } from "./misses.js";
import { badge, holdRow, phase } from "./requests.js";

let opened = null;
let last = null; // the request as it was last seen, and the run of the proxy that had it

// openDetails takes a request's id, or null to close the dialog.
export function openDetails(id) {
  [opened, last] = [id, null];
  if (!id) return byId("request").close();
  holdRow(id);
  byId("request").showModal();
}

// facts leaves out the [label, value] pairs that have no value.
function facts(title, ...pairs) {
  const known = pairs.filter(([, value]) => value);
  return known.length > 0 && el("section", el("h3", title), el("dl", known.map(([label, value]) => [el("dt", label), el("dd", value)])));
}

const timed = (ms) => ms > 0 && duration(ms);

function failure(r) {
  const message = r.error ? el("pre", r.error) : el("p.note", "Its message was kept in memory only, and went with the proxy's restart.");
  return el("section", el("h3.bad", r.status === 200 ? "Failed in mid-stream" : `Failed with status ${r.status}`), message);
}

function why(stats, r) {
  const explained = (reason, rows) => rows.find((row) => reason && sameReason(row, reason));
  const twice = explained(r.prefilled_twice_reason, stats.reuse.by_reason);
  return facts("Why it missed",
    ["Reason", r.miss ? capital(r.miss.summary) : twice && capital(twice.summary)],
    ["Cost", r.miss && cost(r.miss)],
    ["What helps", (explained(r.miss, stats.misses) ?? twice)?.advice]);
}

function tokens(r) {
  const ifCounted = (n) => r.state !== "unknown" && count(n);
  return r.prompt_tokens > 0 && facts("Tokens", ["Prompt", count(r.prompt_tokens)], ["Cached", ifCounted(r.cached_tokens)],
    ["Of those, from disk", ifCounted(r.restored_tokens)], ["Prefilled twice", ifCounted(r.prefilled_twice)], ["Generated", count(r.completion_tokens)]);
}

// fate is what became of a request that is no longer listed, and was running when last seen.
function fate(stats, stale) {
  if (stale) return "rekindle stopped answering while this request ran.";
  return stats.started === last.run ? "It has ended, and has left the list." : "It died with the proxy, which has since been started again.";
}

export function drawDetails(stats, stale) {
  if (!byId("request").open) return;
  const listed = [...stats.running, ...finished(stats)].find((request) => request.id === opened);
  if (listed) last = { request: listed, run: stats.started };
  if (!last) return show(byId("details"), el("p", "This request has left the list."));
  const r = last.request;
  const lost = r.phase && (stale || !listed);
  show(byId("details"),
    lost ? el("p.bad", fate(stats, stale)) : el("p", badge(r), " ", r.phase && phase(r)),
    r.outcome === "failed" && failure(r),
    why(stats, r),
    tokens(r),
    facts("Timings", [lost ? "Last seen after" : "So far", timed(r.elapsed_ms)], ["Lookup and restore", timed(r.restore_ms)], ["Prefill", timed(r.prefill_ms)],
      ["First token", timed(r.ttft_ms) || (r.outcome === "ok" && "The reply showed none, and the engine did not say.")],
      ["Between tokens", timed(r.itl_ms)], ["Tokens a second", r.tokens_per_second > 0 && count(r.tokens_per_second)], ["Total", timed(r.total_ms)]),
    facts("Who and where", ["Arrived", new Date(r.time).toLocaleString()], ["Model", r.served_model ?? r.model], ["Asked for as", r.served_model && r.model], ["Tenant", r.tenant],
      ["API", r.api + (r.stream ? ", streamed" : "")], ["Backend", r.backend], ["X-Request-Id", r.id]));
}
