// Which engines run. A tenant is shown their models, and an admin the backends themselves.

import { byId, el, show } from "./dom.js";
import { count, dotted } from "./format.js";
import { modelLabel } from "./names.js";

const looks = {
  running: ["good", "Ready"],
  prewarming: ["wait", "Prewarming"],
  starting: ["wait", "Starting"],
  stopping: ["wait", "Stopping"],
  stopped: ["unknown", "Not loaded"],
  down: ["bad", "Down"],
  stale: ["unknown", "Unknown"],
};

function entry(state, models, name, ...rest) {
  const [tone, word] = looks[state];
  const labels = models.map((model, i) => [i > 0 && ", ", modelLabel(name, model)]);
  return el("li", el("div.heading", el("h3", labels), el(`span.status.${tone}`, word)), rest);
}

function backendEntry(b, name, stale) {
  const state = b.state === "running" && !b.ready ? "prewarming" : b.state;
  const models = [b.configured_models, b.models, ["*"]].find((names) => names.length > 0);
  const busy = b.in_flight > 0 && !stale && `${count(b.in_flight)}\u00a0${b.state === "running" ? "in flight" : "waiting"}`;
  return entry(stale ? "stale" : state, models, name,
    el("p.note", dotted(b.url, b.kind, b.on_demand && "on demand", b.group && `group ${b.group}`, busy)),
    b.not_saving && el("p.note.bad", "Nothing is saved"),
    b.error && el("pre.bad", b.error));
}

export function drawEngines(stats, name, stale) {
  show(byId("backends"), stats.tenant
    ? stats.models.map((m) => entry(stale ? "stale" : m.state, [m.name], name, m.state === "stopped" && el("p.note", "Starts at the next request.")))
    : stats.backends.map((b) => backendEntry(b, name, stale)));
}
