// Each function draws one panel from /stats.

import { marker } from "./plot.js";
import { byId, bytes, count, duration, el, modelName, percent, plural, show, states, titled } from "./text.js";

export const total = (stats, field) => Object.values(stats.states).reduce((sum, figures) => sum + figures[field], 0);

// bar takes [class, share] pairs.
function bar(...segments) {
  return el("div.bar", segments.filter(([, share]) => share > 0).map(([kind, share]) => {
    const segment = el(`span.${kind}`);
    segment.style.width = `${Math.min(100, 100 * share).toFixed(1)}%`;
    return segment;
  }));
}

const tile = (name, label, value, ...rest) => el(`div.card.tile.${name}`, el("h2", label), el("p.value", value), rest);

function savedTile({ saved }) {
  if (saved.unpriced_tokens > 0 && !saved.disk_ms && !saved.memory_ms) {
    return tile("saved", "Prefill time saved", "–", el("p.note", "Known once a streamed miss has been timed."));
  }
  const both = Math.max(saved.disk_ms, 0) + saved.memory_ms;
  return tile("saved", "Prefill time saved", [duration(saved.disk_ms), " ", el("small", "from disk")],
    bar(["restart", saved.disk_ms / both], ["prefix", saved.memory_ms / both]),
    el("p.note", `and ${duration(saved.memory_ms)} from memory, by estimate`));
}

function hitTile(stats) {
  const prompt = total(stats, "prompt_tokens") - stats.states.unknown.prompt_tokens;
  if (prompt <= 0) return tile("hits", "Hit rate", "–", el("p.note", "The engine has reported no cached-token counts."));
  const [all, disk] = [percent(total(stats, "cached_tokens"), prompt), percent(total(stats, "restored_tokens"), prompt)];
  return tile("hits", "Hit rate", [`${all}%`, " ", el("small", "of tokens")],
    bar(["restart", disk / 100], ["prefix", (all - disk) / 100]), el("p.note", `${disk}% from disk, ${all - disk}% from memory`));
}

function requestsTile(stats) {
  const all = total(stats, "count");
  return tile("count", "Requests", count(all), bar(...Object.keys(states).map((state) => [state, stats.states[state].count / all])),
    el("p.note", `${count(total(stats, "failed"))} failed, ${count(total(stats, "cancelled"))} cancelled`));
}

function diskTile({ cache }) {
  const trouble = [cache.errors > 0 && plural(cache.errors, "error"), cache.saves_dropped > 0 && `${plural(cache.saves_dropped, "save")} dropped`].filter(Boolean);
  return tile("disk", "Disk use", [bytes(cache.bytes), " ", cache.max_bytes > 0 && el("small", `of ${bytes(cache.max_bytes)}`)],
    cache.max_bytes > 0 && bar(["used", cache.bytes / cache.max_bytes]),
    trouble.length > 0 ? el("p.note.bad", trouble.join(", ")) : el("p.note", cache.pending_saves > 0 ? `${plural(cache.pending_saves, "save")} pending` : "No saves pending"));
}

export function drawTiles(stats) {
  show(byId("tiles"), savedTile(stats), hitTile(stats), requestsTile(stats), diskTile(stats));
}

// drawStates is the plot's legend, with each state's figures over all models and sizes.
export function drawStates(stats) {
  const shown = Object.keys(states).filter((state) => state !== "unknown" || stats.states.unknown.count > 0);
  show(byId("states"), shown.map((state) => {
    const { count: requests, timed, ttft_ms: ttft } = stats.states[state];
    return titled(el("div", el("h3", marker(state), state), el("p.note", states[state]),
      timed > 0 ? el("p", el("b", duration(ttft.p50)), el("span.note", ` median of ${count(timed)}`)) : el("p.note", requests > 0 ? `${count(requests)} untimed` : "none yet")),
    timed > 0 ? `Over all models and sizes: median ${duration(ttft.p50)}, p95 ${duration(ttft.p95)}, p99 ${duration(ttft.p99)}` : "None timed yet");
  }));
}

const cost = (miss) => [plural(miss.tokens, "token"), miss.ms > 0 && duration(miss.ms)].filter(Boolean).join(" · ");
const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);
const avoidable = (miss) => miss.cause !== "new_prompt";

export function drawMisses({ misses }) {
  const most = Math.max(...misses.map((miss) => miss.tokens));
  // What can be put right comes first.
  const rows = [...misses.filter(avoidable), ...misses.filter((miss) => !avoidable(miss))].map((miss) =>
    el("li", el("h3", capital(miss.summary)), bar([avoidable(miss) ? "lost" : "unknown", miss.tokens / most]),
      el("p.note", `${plural(miss.count, "request")} · ${cost(miss)}`), miss.advice && el("p.advice", miss.advice)));
  show(byId("misses"), rows.length > 0 ? rows : el("li.note", "No misses to explain."));
}

function reason({ miss, outcome, status }) {
  if (outcome !== "ok") return el("span.bad", outcome === "cancelled" ? "Cancelled" : status === 200 ? "Failed in mid-stream" : `Failed with status ${status}`);
  if (!miss) return null;
  return [el(avoidable(miss) ? "span.lost" : "span", capital(miss.summary)), " ", el("span.note", cost(miss))];
}

function when(time) {
  const date = new Date(time);
  const today = date.toDateString() === new Date().toDateString();
  return titled(el("td.time", today ? date.toLocaleTimeString("en-GB") : date.toLocaleDateString([], { month: "short", day: "numeric" })), date.toLocaleString());
}

export function drawRecent(requests) {
  show(byId("recent"), requests.map((r) => el("tr",
    when(r.time),
    el("td.kind", el(`span.state.${r.state}`, r.state), r.source !== "none" && el("span.note", ` ${r.source}`)),
    titled(el("td.model", el("bdi", modelName(r.model)), r.tenant && el("span.note", ` ${r.tenant}`)), [r.model, r.api, r.backend, r.id].join("\n")),
    el("td.number.tokens", r.prompt_tokens > 0 ? [r.state === "unknown" ? "?" : count(r.cached_tokens), el("span.note", ` / ${count(r.prompt_tokens)}`)] : "–"),
    el("td.number.ttft", r.ttft_ms > 0 ? duration(r.ttft_ms) : "–"),
    el("td.reason", reason(r)))));
}

export function drawBackends({ backends }) {
  byId("engines").hidden = backends.length === 0;
  show(byId("backends"), backends.map((b) => el("li",
    el(`span.status.${b.ready ? "good" : b.up ? "wait" : "bad"}`, b.ready ? "Ready" : b.up ? "Prewarming" : "Down"),
    el("b", b.url),
    el("span.note", [b.kind, b.models.map(modelName).join(", "), `${count(b.in_flight)} in flight`].filter(Boolean).join(" · ")),
    b.not_saving && el("p.bad", `Nothing is saved: ${b.not_saving}`),
    b.error && el("p.bad", b.error))));
}
