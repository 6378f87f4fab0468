// Holds what the proxy last said, and has each panel draw it.

import { chooseDays, drawDays, period } from "./days.js";
import { drawDetails, openDetails } from "./details.js";
import { byId, show } from "./dom.js";
import { drawEngines } from "./engines.js";
import { total } from "./figures.js";
import { drawMisses } from "./misses.js";
import { namer } from "./names.js";
import { drawNotices, drawStale, setStatus } from "./notices.js";
import { poller } from "./poll.js";
import { drawRequests, releaseRow, setPressed, toggleAllRequests } from "./requests.js";
import { key, theme } from "./settings.js";
import { drawStart, rememberFolding } from "./start.js";
import { drawStored } from "./stored.js";
import { drawTiles } from "./tiles.js";
import { choose, drawTimes } from "./times.js";

const themes = ["auto", "light", "dark"];
const main = document.querySelector("main");

let stats = null;
let stored = null;
let days = null;
let heardAt = null;
let stale = false;

const polls = [
  poller(() => "stats", 1000, ({ body, refused }) => {
    if (refused) return askForKey(key.get() !== "");
    stale = !body?.states;
    if (!stale) [stats, heardAt] = [body, new Date()];
    byId("login").hidden = true;
    draw();
  }),
  poller(() => "stats/stored", 4000, ({ body }) => {
    stored = body ?? stored;
    if (body && stats) draw();
  }),
  poller(() => `stats?since=${period()}`, 1000, ({ body }) => {
    days = body ?? days;
    if (body && stats) draw();
  }, 15000),
];
const startPolls = () => polls.forEach((poll) => poll.start());

function draw() {
  byId("forget").hidden = !key.get();
  main.hidden = stats === null;
  main.classList.toggle("stale", stale);
  if (stale) drawStale(heardAt);
  if (stats === null) return;
  const name = namer(stats, stored);
  main.classList.toggle("new", total(stats, "count") === 0);
  if (!stale) drawNotices(stats, name);
  drawTiles(stats, name);
  drawStart(stats);
  drawMisses(stats);
  drawRequests(stats, name, stale);
  drawDetails(stats, stale);
  drawDays(days);
  drawStored(stats, stored, name);
  drawEngines(stats, name, stale);
  drawTimes(stats, name); // last, since the plot takes the height that the others leave it
}

// askForKey leaves nothing of the last key's figures, whether or not the proxy still answers.
function askForKey(refused) {
  polls.forEach((poll) => poll.stop());
  key.set("");
  [stats, stored, days, heardAt, stale] = [null, null, null, null, false];
  openDetails(null);
  document.querySelectorAll("[data-figures], #notices").forEach((node) => show(node));
  draw();
  setStatus("wait", "Needs a key");
  byId("login").hidden = false;
  byId("refused").hidden = !refused;
  byId("key").focus();
}

function applyTheme() {
  const name = themes.includes(theme.get()) ? theme.get() : themes[0];
  document.documentElement.dataset.theme = name;
  show(byId("theme"), `Theme: ${name}`);
}

const thenDraw = (act) => (event) => {
  act(event.target);
  draw();
};

byId("theme").onclick = () => {
  theme.set(themes[(themes.indexOf(document.documentElement.dataset.theme) + 1) % themes.length]);
  applyTheme();
};
byId("login").onsubmit = (event) => {
  event.preventDefault();
  key.set(byId("key").value);
  byId("key").value = "";
  byId("refused").hidden = true;
  startPolls();
};
byId("forget").onclick = () => askForKey(false);
byId("model").onchange = thenDraw(({ value }) => choose({ model: value, size: null }));
byId("size").onchange = thenDraw(({ value }) => choose({ model: byId("model").value, size: Number(value) }));
document.querySelector("#start summary").onclick = rememberFolding;
byId("more").onclick = thenDraw(toggleAllRequests);
byId("running").onclick = byId("recent").onclick = thenDraw((cell) => openDetails(cell.closest("tr").dataset.id));
byId("running").onpointerdown = byId("recent").onpointerdown = ({ button }) => setPressed(button === 0);
document.onpointerup = document.onpointercancel = window.onblur = () => setTimeout(setPressed, 50, false); // the click comes after
byId("request").onclose = releaseRow;
byId("period").onchange = ({ target }) => {
  chooseDays(target.value);
  startPolls();
};
byId("request").onclick = ({ target }) => {
  if (target === byId("request")) openDetails(null); // the click was on the backdrop
};
document.onvisibilitychange = () => {
  if (!document.hidden && byId("login").hidden) startPolls();
};
new ResizeObserver(() => stats && requestAnimationFrame(draw)).observe(byId("plot"));
applyTheme();
startPolls();
