// What the store holds, by tenant and model, with quotas and pins.

import { bar, byId, el, show } from "./dom.js";
import { isFull, savesNothing, shares } from "./figures.js";
import { bytes, count, dotted, percent, plural, when } from "./format.js";
import { modelLabel } from "./names.js";

const pinFaults = { stale: "its model has changed", over_limit: "over the limit", partial: "partly lost" };

const item = (label, note, size) => el("li", el("span", label), el("span.note", note), el("span.number", bytes(size)));

const modelItem = (m, name) => item(modelLabel(name, m.model), dotted(plural(m.tokens, "token"), `used ${when(m.last_used)}`), m.bytes);

const pinItem = (pin, name) => item([el("span.state.pin", "pin"), " ", el("bdi", pin.name)],
  [modelLabel(name, pin.model), ` · ${plural(pin.tokens, "token")}`, pinFaults[pin.state] && el("span.bad", ` · ${pin.state.replace("_", " ")}: ${pinFaults[pin.state]}`)], pin.bytes);

function tenantHeading(share) {
  const use = share.quota > 0 ? `${bytes(share.bytes)} of a quota of ${bytes(share.quota)}` : `${bytes(share.bytes)}, no quota`;
  return [el("div.heading", el("h3", el("bdi", share.tenant)), el("span.note", use)),
    share.quota > 0 && bar([isFull(share) ? "wait" : "unknown", share.bytes / share.quota])];
}

function tenantSection(share, stored, name) {
  const own = (rows) => rows.filter((row) => row.tenant === share.tenant);
  const items = [...own(stored.models).map((m) => modelItem(m, name)), ...own(stored.pins).map((pin) => pinItem(pin, name))];
  return (share.tenant || items.length > 0) && el("section", share.tenant && tenantHeading(share), el("ul", items));
}

function recomputing({ pending_pins: pins, pending_conversations: conversations, tokens, used_tokens: used, failed }) {
  const waiting = [pins > 0 && plural(pins, "pinned prompt"), conversations > 0 && plural(conversations, "conversation")].filter(Boolean).join(" and ");
  const words = dotted(waiting && `${waiting} to go`, tokens > 0 && `${plural(tokens, "token")} done, ${percent(used, tokens)} used`, failed > 0 && `${count(failed)} failed`);
  return words && el("p.note", el("b", "Recomputed after a change: "), words);
}

// stored is null until /stats/stored has answered.
export function drawStored(stats, stored, name) {
  const { cache } = stats;
  const trouble = dotted(cache.errors > 0 && plural(cache.errors, "error"), cache.saves_dropped > 0 && `${plural(cache.saves_dropped, "save")} dropped`);
  show(byId("disk"), dotted(!stats.tenant && `${bytes(cache.bytes)} of ${bytes(cache.max_bytes)} on disk`,
    cache.pending_saves > 0 && `${plural(cache.pending_saves, "save")} pending`), trouble && el("span.bad", ` · ${trouble}`));
  if (!stored) return show(byId("stored"), el("p.note", "Reading the store"));
  const empty = stored.models.length === 0 && el("p.note", savesNothing(stats) ? "Nothing, since no engine saves its KV." : "Nothing yet.");
  show(byId("stored"), recomputing(stats.recompute), [{ tenant: "" }, ...shares(stats)].map((share) => tenantSection(share, stored, name)), empty);
}
