// The daily totals, as four small charts over the same days.

import { byId, el, show, svg } from "./dom.js";
import { figuresOf, lacksPrice, rowName, rows } from "./figures.js";
import { day, duration, percent, plural } from "./format.js";
import { marker, scale, shapes, timeTicks } from "./plot.js";

const [height, top, bottom, left] = [112, 8, 92, 50];
let chosen = "6d"; // and today

export const period = () => chosen;

export function chooseDays(choice) {
  chosen = choice;
}

// The dates are the proxy's own, so no time zone may move them.
const noon = (date) => new Date(`${date}T12:00`);

// calendar lists every day of the period, with its totals if it had requests.
function calendar({ since, until, days }) {
  const all = [];
  for (const date = noon(since); date <= noon(until); date.setDate(date.getDate() + 1)) {
    all.push({ label: day(date), totals: days.find((d) => noon(d.date).toDateString() === date.toDateString()) });
  }
  return all;
}

// frame draws the axes. marks gets a function for the middle of each day, and the width of one.
function frame(name, dates, width, ticks, marks) {
  const step = (width - left) / dates.length;
  return svg("svg", { width, height, role: "img", "aria-label": `${name}, by day` },
    ticks.map(([y, text]) => [svg("line", { class: "grid", x1: left, x2: width, y1: y, y2: y }), svg("text", { x: left - 6, y: y + 4, "text-anchor": "end" }, text)]),
    svg("text", { x: left, y: height - 3 }, dates[0].label),
    svg("text", { x: width, y: height - 3, "text-anchor": "end" }, dates.at(-1).label),
    marks((i) => left + (i + 0.5) * step, step));
}

// bars takes a function that gives a day's [value, words], or nothing.
function bars(name, tone, dates, width, read, tick, least) {
  const values = dates.map(({ totals }) => totals && read(totals));
  const most = Math.max(least, ...values.filter(Boolean).map(([value]) => value));
  return frame(name, dates, width, [[top, tick(most)], [bottom, "0"]], (x, step) => values.map((found, i) => {
    if (!found) return null;
    const [tall, wide] = [Math.max(1.5, ((bottom - top) * found[0]) / most), Math.min(22, 0.7 * step)];
    return svg("rect", { class: `day ${tone}`, x: x(i) - wide / 2, y: bottom - tall, width: wide, height: tall }, svg("title", {}, `${dates[i].label}: ${found[1]}`));
  }));
}

function medians(name, dates, width, states) {
  const series = states.map((state) => ({
    state,
    points: dates.map(({ label, totals }, i) => totals && { i, label, ...figuresOf(totals, state) }).filter((p) => p?.timed > 0),
  }));
  const ticks = timeTicks(series.flatMap((s) => s.points.map((p) => p.ttft_ms.p50)));
  const y = scale(ticks[0], ticks.at(-1), bottom, top);
  return frame(name, dates, width, [ticks[0], ticks.at(-1)].map((tick) => [y(tick), duration(tick)]), (x, step) => series.map(({ state, points }) => {
    const place = (p) => `${x(p.i)},${y(p.ttft_ms.p50)}`;
    return svg("g", { class: `series ${state}` }, svg("polyline", { points: points.map(place).join(" ") }),
      points.map((p) => svg("path", { d: shapes[state], transform: `translate(${place(p)}) scale(${step < 12 ? 0.6 : 1})` },
        svg("title", {}, `${p.label}, ${rowName(state)}: ${duration(p.ttft_ms.p50)}, median of ${p.timed}`))));
  }));
}

const savedWords = (saved) => (lacksPrice(saved) ? `${plural(saved.unpriced_restored_tokens, "token")}, no price yet` : duration(saved.disk_ms));

const shareOf = (field) => ({ reuse }) => reuse.prompt_tokens > 0 && [reuse[field] / reuse.prompt_tokens, percent(reuse[field], reuse.prompt_tokens)];

// report is /stats for the period, or null until that has answered.
export function drawDays(report) {
  const box = byId("charts");
  if (!report?.days?.length) return show(box, el("p.note", report ? "No requests in these days." : "Reading the days"));
  const width = Math.floor(parseFloat(getComputedStyle(box).gridTemplateColumns)) || 0; // of one column
  if (width <= left) return;
  const dates = calendar(report);
  const chart = (name, sum, draw, ...rest) => el("figure", el("figcaption", el("span.note", name), " ", sum && el("b", sum)), draw(name), rest);
  const share = (name, tone, field, least) =>
    chart(name, shareOf(field)(report)[1], () => bars(name, tone, dates, width, shareOf(field), (most) => percent(most, 1), least));
  const states = Object.keys(rows).filter((state) => figuresOf(report, state).timed > 0);
  show(box,
    chart("Time saved from disk", savedWords(report.saved), (name) => bars(name, "restart", dates, width, ({ saved }) => [saved.disk_ms, savedWords(saved)], duration, 1000)),
    share("Hit rate", "prefix", "cached_tokens", 1),
    share("Prefilled twice", "wait", "prefilled_twice", 0.05),
    chart("Median time to first token", "", (name) => (states.length > 0 ? medians(name, dates, width, states) : el("p.note", "None timed")),
      el("p.note.key", states.map((state) => el("span", marker(state), rowName(state))))));
}
