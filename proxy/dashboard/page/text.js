// Builds elements and words figures. A string given as a child is always text, never markup.

export const states = {
  cold: "computed afresh",
  prefix: "from engine memory",
  warm: "from disk",
  restart: "after a restart",
  unknown: "no count reported",
};

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat().filter(Boolean));
  return node;
}

// el("span.state.cold", "text") makes an HTML element with those classes.
export function el(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  return fill(document.createElement(tag), classes.length ? { class: classes.join(" ") } : {}, children);
}

export function svg(tag, attributes, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

export function titled(node, title) {
  node.title = title;
  return node;
}

export const byId = (id) => document.getElementById(id);

// show replaces a node's children only if they differ, so that a selection or a tooltip outlives a refresh.
export function show(node, ...children) {
  const next = fill(node.cloneNode(), {}, children);
  if (!next.isEqualNode(node)) node.replaceChildren(...next.childNodes);
}

const rounded = (n) => String(Number(n.toPrecision(n >= 100 ? 3 : 2)));

export const count = (n) => n.toLocaleString("en-US");

export const plural = (n, noun) => `${count(n)} ${noun}${n === 1 ? "" : "s"}`;

// A figure and its unit are joined by a space that does not break.
export function duration(ms) {
  if (ms < 0) return "−" + duration(-ms);
  if (ms < 999.5) return `${rounded(ms)}\u00a0ms`;
  if (ms < 120e3) return `${rounded(ms / 1e3)}\u00a0s`;
  if (ms < 7200e3) return `${rounded(ms / 60e3)}\u00a0min`;
  return `${rounded(ms / 3600e3)}\u00a0h`;
}

export function bytes(n) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(n, 1)) / 10));
  return `${rounded(n / 1024 ** power)}\u00a0${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export const context = (tokens) => (tokens >= 2 ** 20 ? `${tokens / 2 ** 20}M` : tokens >= 1024 ? `${tokens / 1024}K` : String(tokens));

// percent never rounds up to 100.
export const percent = (part, whole) => (part < whole ? Math.min(99, Math.round((100 * part) / whole)) : 100);

// modelName shortens a path to its file's name, which is how llama-server is often addressed.
export const modelName = (model) => (model.startsWith("/") && model.split("/").pop()) || model || "(no name)";
