// The header's status, and the warnings under it.

import { byId, el, show } from "./dom.js";
import { isFull, shares } from "./figures.js";
import { bytes, capital, plural, when } from "./format.js";

export function setStatus(tone, text) {
  byId("status").className = `status ${tone}`;
  show(byId("status"), text);
}

const notice = (tone, title, text) => el(`p.notice.${tone}`, el("b", title), " ", text);
const sentence = (text) => capital(text).replace(/\.?$/, ".");

export function drawStale(heardAt) {
  setStatus("bad", "No answer; retrying");
  show(byId("notices"), notice("bad", "rekindle does not answer.",
    heardAt ? `The figures below are stale: they are from ${when(heardAt)}.` : "Check that rekindle serve is running."));
}

// A tenant is told which models are at fault, and an admin which backends, and why.
function faults(stats, name) {
  if (stats.tenant) {
    const advice = "Tell whoever runs this proxy.";
    return {
      down: stats.models.filter((m) => m.state === "down").map((m) => notice("bad", `The engine for ${name(m.name)} is down.`, advice)),
      unsaved: stats.models.filter((m) => m.not_saving).map((m) => notice("wait", `Nothing is saved for ${name(m.name)},`, `so a restart loses its cache. ${advice}`)),
    };
  }
  return {
    down: stats.backends.filter((b) => b.state === "down").map((b) => notice("bad", `The engine at ${b.name} is down.`, "Its error is under Engines.")),
    unsaved: stats.backends.filter((b) => b.not_saving).map((b) => notice("wait", `Nothing is saved for ${b.name}.`, sentence(b.not_saving))),
  };
}

const quotaNotice = (share, stats) => notice("wait", `The quota of ${share.tenant} is nearly used up: ${bytes(share.bytes)} of ${bytes(share.quota)}.`,
  `New prompts evict its older ones. To keep more, ${stats.tenant ? "ask whoever runs this proxy" : "raise its quota in the proxy's config"}.`);

export function drawNotices(stats, name) {
  const { down, unsaved } = faults(stats, name);
  if (down.length > 0) setStatus("bad", `${plural(down.length, stats.tenant ? "model" : "engine")} down`);
  else if (unsaved.length > 0) setStatus("wait", "Live, but not saving");
  else if (stats.cache.limited) setStatus("wait", "Live, but not saving everything");
  else if (stats.models.some((m) => m.state === "starting")) setStatus("wait", "Engine starting");
  else setStatus("good", "Live");
  // A busy tenant's quota is always full. That is worth a warning only once it has cost something.
  const costly = stats.misses.some((miss) => miss.pattern === "quota_full");
  const limited = stats.cache.limited && notice("wait", "Not all is saved:", `${stats.cache.limited}.`);
  show(byId("notices"), down, unsaved, limited, costly && shares(stats).filter(isFull).map((share) => quotaNotice(share, stats)));
}
