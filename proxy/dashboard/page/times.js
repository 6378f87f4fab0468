// Time to first token. Models and prompt sizes differ too much to be mixed, so the plot is of one model, and its legend of one size.

import { byId, el, show, titled, withAttributes } from "./dom.js";
import { finished, states } from "./figures.js";
import { context, count, duration, times } from "./format.js";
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
  const { timed, ttft_ms: ttft } = row.states[state];
  const heading = [el("h3", marker(state), state), el("p.note", states[state])];
  if (timed === 0) return el("div", heading, el("p.note", "none timed"));
  return titled(el("div", heading, el("p", el("b", duration(ttft.p50)), el("span.note", ` median of ${count(timed)}`)),
    row.speed_up[state] && el(`p.gain.${state}`, `${times(row.speed_up[state])} as fast as cold`)),
  `p95 ${duration(ttft.p95)}, p99 ${duration(ttft.p99)}`);
}

// Unless the user has chosen, it shows the model last timed, at the largest size that can be compared.
export function drawTimes(stats, name) {
  const models = [...new Set(stats.by_context.map((row) => row.model))];
  const timed = finished(stats).filter((r) => r.ttft_ms > 0);
  const model = [chosen.model, ...timed.map((r) => r.model), models[0]].find((m) => models.includes(m));
  const rows = stats.by_context.filter((r) => r.model === model && Object.values(r.states).some((s) => s.timed > 0));
  const row = rows.find((r) => r.context === chosen.size) ?? rows.findLast((r) => Object.keys(r.speed_up).length > 0) ?? rows.at(-1);
  drawPicker(byId("model"), models, name, model);
  drawPicker(byId("size"), rows.map((r) => r.context), (size) => `${context(size)} tokens`, row?.context);
  const shown = Object.keys(states).filter((state) => row && (state !== "unknown" || row.states.unknown.timed > 0));
  show(byId("states"), shown.map((state) => legendEntry(row, state)));
  drawPlot(byId("plot"), rows, timed.filter((r) => r.model === model), row?.context);
}
