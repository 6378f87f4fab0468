// Builds elements. A string given as a child is always text, never markup.

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat(Infinity).filter(Boolean));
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

export const withAttributes = (node, attributes) => fill(node, attributes, []);

export const titled = (node, title) => withAttributes(node, { title });

export const byId = (id) => document.getElementById(id);

// show replaces a node's children only if they differ, so that a selection or a tooltip outlives a refresh.
export function show(node, ...children) {
  const next = fill(node.cloneNode(), {}, children);
  if (!next.isEqualNode(node)) node.replaceChildren(...next.childNodes);
}

// bar takes [class, share] pairs.
export function bar(...segments) {
  return el("div.bar", segments.filter(([, share]) => share > 0).map(([kind, share]) => {
    const segment = el(`span.${kind}`);
    segment.style.width = `${Math.min(100, 100 * share).toFixed(1)}%`;
    return segment;
  }));
}
