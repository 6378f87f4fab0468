// Time to first token. Models and prompt sizes differ too much to be mixed, so the plot is of one model, and its legend of one size.

import { byId, el, show, titled, withAttributes } from "./dom.js";
import { figuresOf, finished, rowName, rows, total, untimed } from "./figures.js";
import { context, count, duration, plural, times } from "./format.js";
import { drawPlot, marker } from "./plot.js";

let chosen = { model: null, size: null };

export function choose(choice) {
  chosen = choice;
}

function drawPicker(select, values, word, value) {
  show(select, values.map((v) => withAttributes(el("option", word(v)), { value: v })));
  select.hidden = values.length === 0;
  select.value = value;
}

function legendEntry(row, state) {
  const figures = figuresOf(row, state);
  const { timed, ttft_ms: ttft } = figures;
  const heading = [el("h3", marker(state), rowName(state)), el("p.note", rows[state])];
  if (timed === 0 && untimed(figures) === 0) return el("div", heading, el("p.note", "none timed"));
  if (timed === 0) {
    return el("div", heading, el("p", figures.total_ms.p50 > 0 && el("b", duration(figures.total_ms.p50)), el("span.note", figures.total_ms.p50 > 0 ? " in all; first token not timed" : "not timed")),
      figures.restored_tokens > 0 && el("p.note", `${plural(figures.restored_tokens, "token")} restored`));
  }
  return titled(el("div", heading, el("p", el("b", duration(ttft.p50)), el("span.note", ` median of ${count(timed)}`)),
    row.speed_up[state] && el(`p.gain.${state}`, `${times(row.speed_up[state])} as fast as cold`)),
  `p95 ${duration(ttft.p95)}, p99 ${duration(ttft.p99)}`);
}

function whyEmpty(stats, bySize) {
  const { unknown } = stats.states;
  if (bySize.some((row) => Object.values(row.states).some((s) => untimed(s) > 0))) {
    return "This engine does not say when an unstreamed reply's first token came. Below are the replies' total times. Streams are timed on any engine.";
  }
  if (unknown.timed + untimed(unknown) > 0) return "The engine reported no token counts, so its replies have no prompt size to be plotted at.";
  if (total(stats, "cancelled") > 0) return "A cancelled request is not timed. Let one run to its end.";
  return "No request has succeeded yet.";
}

// Unless the user has chosen, it shows the model last timed, at the largest size that can be compared.
export function drawTimes(stats, name) {
  const models = [...new Set(stats.by_context.map((row) => row.model))];
  const timed = finished(stats).filter((r) => r.ttft_ms > 0);
  const model = [chosen.model, ...timed.map((r) => r.model), models[0]].find((m) => models.includes(m));
  const bySize = stats.by_context.filter((r) => r.model === model && Object.values(r.states).some((s) => s.timed + untimed(s) > 0));
  const row = bySize.find((r) => r.context === chosen.size) ?? bySize.findLast((r) => Object.keys(r.speed_up).length > 0) ?? bySize.at(-1);
  drawPicker(byId("model"), models, name, model);
  drawPicker(byId("size"), bySize.map((r) => r.context), (size) => `${context(size)} tokens`, row?.context);
  const isRare = (state) => state === "unknown" || state === "unrestored";
  const shown = Object.keys(rows).filter((state) => row && (!isRare(state) || figuresOf(row, state).timed + untimed(figuresOf(row, state)) > 0));
  show(byId("states"), shown.map((state) => legendEntry(row, state)));
  drawPlot(byId("plot"), bySize, timed.filter((r) => r.model === model), row?.context, whyEmpty(stats, bySize));
}
