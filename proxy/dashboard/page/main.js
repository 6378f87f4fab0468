// Polls /stats, and decides what the page shows.

import { drawBackends, drawMisses, drawRecent, drawStates, drawTiles, total } from "./panels.js";
import { drawPlot } from "./plot.js";
import { byId, el, modelName, show } from "./text.js";

const pollMillis = 2000;
const fewRequests = 10;
const themes = ["auto", "light", "dark"];

// A browser may forbid storage; then a choice lasts until the page is reloaded.
function setting(storage, name) {
  const attempt = (action) => {
    try {
      return action(window[storage]);
    } catch {
      return null;
    }
  };
  let value = attempt((s) => s.getItem(name)) ?? "";
  return {
    get: () => value,
    set(next) {
      value = next;
      attempt((s) => s.setItem(name, next));
    },
  };
}

const key = setting("sessionStorage", "rekindle.key");
const theme = setting("localStorage", "rekindle.theme");
let stats = null;
let chosenModel = null;
let allRequests = false;
let timer;
let latestPoll = 0;

function drawEmpty() {
  const base = new URL("v1", location.href).href;
  const model = stats.backends.flatMap((b) => b.models)[0] ?? "MODEL";
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  show(byId("base-url"), base);
  show(byId("example"), [
    `curl ${quoted(base + "/chat/completions")}`,
    "-H 'Content-Type: application/json'",
    key.get() && '-H "Authorization: Bearer $REKINDLE_API_KEY"',
    `-d ${quoted(`{"model": ${JSON.stringify(model)}, "stream": true,\n       "messages": [{"role": "user", "content": "Hello"}]}`)}`,
  ].filter(Boolean).join(" \\\n  "));
}

// Models differ too much in speed to share a plot. It shows the one chosen, or else the one last used.
function drawTimes() {
  const models = [...new Set(stats.by_context.map((row) => row.model))];
  const model = [chosenModel, ...stats.recent.filter((r) => r.ttft_ms > 0).map((r) => r.model), models[0]].find((m) => models.includes(m));
  const select = byId("model");
  show(select, models.map((name) => Object.assign(el("option", modelName(name)), { value: name })));
  select.hidden = models.length === 0;
  select.value = model;
  drawPlot(byId("plot"), stats.by_context.filter((row) => row.model === model), stats.recent.filter((r) => r.model === model));
}

function draw() {
  const busy = stats !== null && total(stats, "count") > 0;
  byId("empty").hidden = stats === null || busy;
  byId("forget").hidden = stats === null || !key.get();
  document.body.classList.toggle("idle", !busy);
  drawBackends(stats ?? { backends: [] });
  if (busy) {
    drawTiles(stats);
    drawStates(stats);
    drawMisses(stats);
    drawRecent(allRequests ? stats.recent : stats.recent.slice(0, fewRequests));
    byId("requests").hidden = stats.recent.length === 0;
    byId("more").hidden = stats.recent.length <= fewRequests;
    show(byId("more"), allRequests ? "Show fewer" : `Show all ${stats.recent.length}`);
    drawTimes();
  } else if (stats !== null) {
    drawEmpty();
  }
}

function setStatus(kind, text) {
  byId("status").className = `status ${kind}`;
  show(byId("status"), text);
}

function askForKey(refused) {
  stats = null;
  key.set("");
  for (const id of ["tiles", "plot", "states", "model", "misses", "recent", "example"]) show(byId(id)); // the last key's figures
  byId("login").hidden = false;
  byId("refused").hidden = !refused;
  setStatus("wait", "Needs a key");
  draw();
  byId("key").focus();
}

async function poll() {
  clearTimeout(timer);
  const mine = ++latestPoll;
  let response, body;
  try {
    const headers = key.get() ? { "X-Api-Key": key.get() } : {};
    response = await fetch("stats", { headers, cache: "no-store", signal: AbortSignal.timeout(10e3) });
    if (response.ok) body = await response.json();
  } catch {
    // Shown below. The last figures stay.
  }
  if (mine !== latestPoll) return;
  if (response?.status === 401) return askForKey(key.get() !== "");
  if (!document.hidden) timer = setTimeout(poll, pollMillis);
  if (!body?.states) return setStatus("bad", "No answer; retrying");
  stats = body;
  byId("login").hidden = true;
  setStatus("good", "Live");
  draw();
}

function applyTheme() {
  const name = themes.includes(theme.get()) ? theme.get() : themes[0];
  document.documentElement.dataset.theme = name;
  show(byId("theme"), `Theme: ${name}`);
}

byId("theme").onclick = () => {
  theme.set(themes[(themes.indexOf(document.documentElement.dataset.theme) + 1) % themes.length]);
  applyTheme();
};
byId("login").onsubmit = (event) => {
  event.preventDefault();
  // A header carries bytes, and the proxy compares UTF-8.
  key.set(String.fromCharCode(...new TextEncoder().encode(byId("key").value.trim())));
  byId("key").value = "";
  poll();
};
byId("forget").onclick = () => {
  key.set("");
  poll();
};
byId("model").onchange = (event) => {
  chosenModel = event.target.value;
  draw();
};
byId("more").onclick = () => {
  allRequests = !allRequests;
  draw();
};
document.onvisibilitychange = () => document.hidden || !byId("login").hidden || poll();
new ResizeObserver(() => document.body.classList.contains("idle") || drawTimes()).observe(byId("plot"));
applyTheme();
poll();
