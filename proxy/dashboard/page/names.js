// Shortens models' names, as far as they can still be told apart.

import { el, titled } from "./dom.js";

const longest = 44;

const isPath = (name) => /^([/~.]|[A-Za-z]:\\)/.test(name);
const lastSteps = (name, n) => (isPath(name) ? name.split(/[/\\]/).filter(Boolean).slice(-n).join("/") : name);

function clipped(name) {
  const letters = [...name];
  return letters.length > longest ? `${letters.slice(0, longest / 2).join("")}…${letters.slice(1 - longest / 2).join("")}` : name;
}

// namer returns a function that words a model's name, given all that are on the page.
export function namer(models) {
  const all = [...new Set(models)];
  const forms = [1, 2, 3].map((n) => (name) => clipped(lastSteps(name, n)));
  const short = new Map(all.map((name) => {
    const form = forms.find((f) => !all.some((other) => other !== name && f(other) === f(name)));
    return [name, form?.(name)];
  }));
  return (name) => (name === "*" ? "any model" : short.get(name) || name || "(no name)");
}

// modelLabel isolates the name's writing direction, and has all of it as a tooltip.
export const modelLabel = (name, model) => titled(el("bdi", name(model)), model);
