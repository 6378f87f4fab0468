// The plot of time to first token against prompt size, on logarithmic axes.

import { el, show, svg } from "./dom.js";
import { figuresOf, rowName, rowOf, rows } from "./figures.js";
import { context, count, duration } from "./format.js";

// Each state has a shape as well as a colour.
export const shapes = {
  cold: "M-4-4h8v8h-8z",
  prefix: "M0-5.5l5.5 9.5h-11z",
  warm: "M0-5.5l5.5 5.5-5.5 5.5-5.5-5.5z",
  restart: "M-4.5 0a4.5 4.5 0 1 0 9 0a4.5 4.5 0 1 0-9 0",
  unrestored: "M-5-3l2-2 3 3 3-3 2 2-3 3 3 3-2 2-3-3-3 3-2-2 3-3z",
  unknown: "M-5-2h10v4h-10z",
};

export function marker(state) {
  return svg("svg", { class: `marker ${state}`, viewBox: "-6 -6 12 12", "aria-hidden": "true" }, svg("path", { d: shapes[state] ?? "" }));
}

export const scale = (low, high, from, to) => (value) => from + ((to - from) * Math.log(value / low)) / Math.log(high / low);

export function timeTicks(values) {
  const all = [0.001, 0.01, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1e3, 3e3, 10e3, 30e3, 60e3, 180e3, 600e3, 1800e3, 7200e3, 86400e3];
  const first = Math.max(0, all.findLastIndex((tick) => tick < Math.min(...values) / 1.1));
  const last = all.findIndex((tick) => tick > Math.max(...values) * 1.1);
  return all.slice(first, last < 0 ? undefined : last + 1);
}

// drawPlot takes one model's rows of by_context, its recent requests, the size to mark, and what to say if nothing is timed.
export function drawPlot(box, bySize, requests, marked, whyEmpty) {
  const series = Object.keys(rows).map((state) => ({
    state,
    points: bySize.map((row) => ({ size: row.context, ...figuresOf(row, state) })).filter((p) => p.timed > 0),
  }));
  const medians = series.flatMap((s) => s.points);
  if (medians.length === 0) {
    show(box, el("p.placeholder", whyEmpty));
    return;
  }
  // The smallest context size takes in all shorter prompts.
  const dots = requests
    .filter((r) => r.outcome === "ok" && r.ttft_ms > 0 && r.prompt_tokens > 0)
    .map((r) => ({ ...r, size: Math.max(r.prompt_tokens, 200) }));
  const sizes = medians.map((p) => p.size);
  const [smallest, largest] = [Math.min(...sizes), Math.max(...sizes)];
  const ticks = timeTicks([...medians.map((p) => p.ttft_ms.p50), ...dots.map((r) => r.ttft_ms)]);
  const [width, height, left, bottom] = [box.clientWidth, box.clientHeight, 56, box.clientHeight - 40];
  const x = scale(smallest / 1.45, largest * 1.45, left, width - 4);
  const y = scale(ticks[0], ticks.at(-1), bottom, 10);

  const band = Math.min(44, x(2) - x(1));
  const marks = [svg("rect", { class: "band", x: x(marked) - band / 2, y: 0, width: band, height: bottom + 24, rx: 6 })];
  for (const tick of ticks) {
    marks.push(svg("line", { class: "grid", x1: left, x2: width, y1: y(tick), y2: y(tick) }));
    marks.push(svg("text", { x: left - 8, y: y(tick) + 4, "text-anchor": "end" }, duration(tick)));
  }
  for (let size = smallest, step = x(2) - x(1) < 40 ? 4 : 2; size <= largest; size *= step) {
    marks.push(svg("text", { x: x(size), y: bottom + 18, "text-anchor": "middle" }, context(size)));
  }
  marks.push(svg("text", { x: width / 2, y: height - 4, "text-anchor": "middle" }, "prompt tokens; lines join medians, dots are requests"));
  for (const r of dots) {
    marks.push(svg("circle", { class: `dot ${rowOf(r)}`, cx: x(r.size), cy: y(r.ttft_ms), r: 3 },
      svg("title", {}, `${rowName(rowOf(r))}: ${duration(r.ttft_ms)} for ${count(r.prompt_tokens)} tokens`)));
  }
  for (const { state, points } of series.filter((s) => s.points.length > 0)) {
    const place = (p) => `${x(p.size)},${y(p.ttft_ms.p50)}`;
    marks.push(svg("g", { class: `series ${state}` },
      svg("polyline", { points: points.map(place).join(" ") }),
      points.map((p) => svg("path", { d: shapes[state], transform: `translate(${place(p)}) scale(1.2)` },
        svg("title", {}, `${rowName(state)} at ${context(p.size)}: median ${duration(p.ttft_ms.p50)}, p95 ${duration(p.ttft_ms.p95)}, ${count(p.timed)} timed`)))));
  }
  show(box, svg("svg", { width, height, role: "img", "aria-label": "Median time to first token, by state and prompt size" }, marks));
}
