// The four figures that the page leads with.

import { bar, byId, el, show } from "./dom.js";
import { figuresOf, lacksPrice, savesNothing, total } from "./figures.js";
import { context, count, duration, percent, plural, times } from "./format.js";
import { modelLabel } from "./names.js";

const tile = (kind, label, value, unit, ...rest) => el(`div.card.tile.${kind}`, el("h2", label), el("p.value", value, " ", unit && el("small", unit)), rest);
const unknown = (kind, label, why) => tile(kind, label, "–", "", el("p.note", why));
const noCounts = "Known once the engine has reported its cached tokens.";

function savedTile({ saved }) {
  const unpriced = saved.unpriced_tokens > 0 && el("p.note", `${plural(saved.unpriced_tokens, "reused token")} with no price until a miss of their model is timed`);
  if (lacksPrice(saved)) return tile("saved", "Time saved", count(saved.unpriced_restored_tokens), "tokens from disk", unpriced);
  if (unpriced && !saved.disk_ms && !saved.memory_ms) return tile("saved", "Time saved", "–", "", unpriced);
  const both = Math.max(saved.disk_ms, 0) + saved.memory_ms;
  const memoryLacksPrice = saved.memory_ms === 0 && saved.unpriced_tokens > saved.unpriced_restored_tokens;
  return tile("saved", "Time saved", duration(saved.disk_ms), "from disk",
    bar(["restart", saved.disk_ms / both], ["prefix", saved.memory_ms / both]),
    !memoryLacksPrice && el("p.note", `and ${duration(saved.memory_ms)} by the engine's own memory`), unpriced);
}

function twiceTile({ reuse }) {
  const { prompt_tokens: prompt, prefilled_twice: twice } = reuse;
  if (prompt === 0) return unknown("twice", "Prefilled twice", noCounts);
  return tile(twice < prompt / 100 ? "twice.low" : "twice", "Prefilled twice", percent(twice, prompt), "of prompt tokens",
    bar(["wait", twice / prompt]), el("p.note", `${count(twice)} of ${count(prompt)} tokens`));
}

// speedTile takes the largest prompt size that has been timed both cold and from the store, after a restart if there was one.
function speedTile(stats, name) {
  for (const [state, words] of [["restart", "after a restart"], ["warm", "from disk"]]) {
    const row = stats.by_context.filter((r) => r.speed_up[state]).sort((a, b) => b.context - a.context)[0];
    if (!row) continue;
    const [cold, hit] = [row.states.cold.ttft_ms.p50, figuresOf(row, state).ttft_ms.p50];
    return tile("speed", `Speed-up ${words}`, times(row.speed_up[state]), `at ${context(row.context)} tokens`,
      bar([state, hit / cold]), el("p.note", `${duration(hit)} against ${duration(cold)} cold `, modelLabel(name, row.model)));
  }
  return unknown("speed", "Speed-up after a restart",
    savesNothing(stats) ? "None while nothing is saved." : "Known once a prompt size has been timed both cold and from disk.");
}

function hitTile(stats) {
  const prompt = total(stats, "prompt_tokens") - stats.states.unknown.prompt_tokens;
  if (prompt <= 0) return unknown("hits", "Hit rate", noCounts);
  const [cached, disk, ahead] = [total(stats, "cached_tokens"), total(stats, "restored_tokens"), stats.next_turn];
  return tile("hits", "Hit rate", percent(cached, prompt), "of tokens",
    bar(["restart", disk / prompt], ["prefix", (cached - disk) / prompt]),
    el("p.note", `${percent(disk, prompt)} from disk, ${percent(cached - disk, prompt)} from memory`),
    ahead?.tokens > 0 && el("p.note", `${count(ahead.tokens)} prefilled ahead, ${percent(ahead.used_tokens, ahead.tokens)} used`));
}

export function drawTiles(stats, name) {
  show(byId("tiles"), savedTile(stats), twiceTile(stats), speedTile(stats, name), hitTile(stats));
}
