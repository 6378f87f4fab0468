// Gives each model one name, shortened as far as it can still be told apart.

import { el, titled } from "./dom.js";
import { finished } from "./figures.js";

const longest = 44;

const isPath = (name) => /^([/~.]|[A-Za-z]:\\)/.test(name);
const lastSteps = (name, n) => (isPath(name) ? name.split(/[/\\]/).filter(Boolean).slice(-n).join("/") : name);

function clipped(name) {
  const letters = [...name];
  return letters.length > longest ? `${letters.slice(0, longest / 2).join("")}…${letters.slice(1 - longest / 2).join("")}` : name;
}

function shortener(models) {
  const all = [...new Set(models)];
  const forms = [1, 2, 3].map((n) => (name) => clipped(lastSteps(name, n)));
  const short = new Map(all.map((name) => {
    const form = forms.find((f) => !all.some((other) => other !== name && f(other) === f(name)));
    return [name, form?.(name)];
  }));
  return (name) => (name === "*" ? "any model" : short.get(name) || name || "(no name)");
}

// namer returns a function that words a model's name, be that a client's, an engine's or the store's.
// Where clients have several names for one model, the figures are kept apart, so each of those is added.
export function namer(stats, stored) {
  const own = stats.models.map((model) => model.name);
  const labels = new Map(stats.models.flatMap((model) => (model.labels ?? []).map((label) => [label, model.name])));
  const answered = finished(stats).filter((r) => r.outcome === "ok").reverse();
  const served = new Map(answered.map((r) => [r.model, r.served_model ?? r.model]));
  const nameOf = (model) => served.get(model) ?? (own.includes(model) ? model : labels.get(model) ?? model);
  const asked = [...new Set([stats.by_context, answered].flat().map((row) => row.model))];
  const all = [finished(stats), stats.running, stored?.models ?? [], stored?.pins ?? []].flat().map((row) => row.model).concat(asked, own);
  const short = shortener([...all.filter((model) => !labels.has(model) || asked.includes(model)), ...all.map(nameOf)]);
  const isOneOfSeveral = (model) => asked.includes(model) && asked.some((other) => other !== model && nameOf(other) === nameOf(model));
  return (model) => short(nameOf(model)) + (nameOf(model) !== model && isOneOfSeveral(model) ? ` as ${short(model)}` : "");
}

// modelLabel isolates the name's writing direction, and has all of it as a tooltip.
export const modelLabel = (name, model) => titled(el("bdi", name(model)), model);
