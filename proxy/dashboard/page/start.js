// The steps for a new user. They stay at the top until each has been seen to work.

import { byId, el, show } from "./dom.js";
import { savesNothing, total } from "./figures.js";
import { key, stepsFolded } from "./settings.js";

const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
const badge = (state) => el(`span.state.${state}`, state);

function example(base, model) {
  return [
    `curl ${quoted(base + "/chat/completions")}`,
    "-H 'Content-Type: application/json'",
    key.get() && '-H "Authorization: Bearer $REKINDLE_API_KEY"',
    `-d ${quoted(`{"model": ${JSON.stringify(model)}, "stream": true, "max_tokens": 32,\n       "messages": [{"role": "user", "content": "Hello"}]}`)}`,
  ].filter(Boolean).join(" \\\n  ");
}

function steps(stats) {
  const base = new URL("v1", location.href).href;
  const model = stats.models.find((m) => m.name !== "*")?.name ?? "MODEL";
  const restart = savesNothing(stats)
    ? "Put right the warning above. Until then nothing is saved, and a restart of the engine loses its cache."
    : ["Restart the engine and send it again. It comes back from disk, as ", badge("restart"), "."];
  return [
    {
      done: total(stats, "count") > total(stats, "failed"),
      text: ["Give your client the base URL ", el("code", base), ", or try this:", el("pre", example(base, model))],
    },
    {
      // The smallest size takes in all shorter prompts, down to "Hello".
      done: stats.by_context.some((row) => row.context > 256 && row.states.prefix.count + row.states.warm.count + row.restarts.restored.count > 0),
      text: ["Send a long prompt twice, a page of text or more. The first is ", badge("cold"), ", the second a ", badge("prefix"), " hit."],
    },
    !stats.tenant && { done: stats.restarts.restored.restored_tokens > 0, text: restart }, // the engine is not a tenant's to restart
  ].filter(Boolean);
}

// rememberFolding is for a click on the card's summary, which has yet to fold or unfold it.
export const rememberFolding = () => stepsFolded.set(byId("start").open ? "yes" : "");

export function drawStart(stats) {
  const all = steps(stats);
  const done = all.filter((step) => step.done).length;
  const card = byId("start");
  const stage = done === all.length ? "done" : "begun";
  if (card.dataset.stage !== stage) card.open = stage !== "done" && !stepsFolded.get(); // between stages it is the user's to fold
  card.dataset.stage = stage;
  show(byId("progress"), `${done} of ${all.length} done`);
  show(byId("steps"), all.map((step) => el(step.done ? "li.done" : "li", el("div", step.text))));
}
