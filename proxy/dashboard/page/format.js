// Words figures. A figure and its unit are joined by a space that does not break.

const rounded = (n) => String(Number(n.toPrecision(n >= 100 ? 3 : 2)));

export const count = (n) => n.toLocaleString("en-US");

export const plural = (n, noun) => `${count(n)} ${noun}${n === 1 ? "" : "s"}`;

export const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);

// dotted joins the parts that there are.
export const dotted = (...parts) => parts.filter(Boolean).join(" · ");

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

export const times = (ratio) => `${rounded(ratio)}\u00a0×`;

export const context = (tokens) => (tokens >= 2 ** 20 ? `${tokens / 2 ** 20}M` : tokens >= 1024 ? `${tokens / 1024}K` : String(tokens));

// percent rounds neither down to 0 nor up to 100.
export function percent(part, whole) {
  const share = (100 * part) / whole;
  if (share > 0 && share < 0.1) return "<0.1%";
  if (share < 10) return `${Number(share.toFixed(1))}%`;
  return `${part < whole ? Math.min(99, Math.round(share)) : 100}%`;
}

export const day = (date) => date.toLocaleDateString([], { month: "short", day: "numeric" });

// when gives the time of day, after the date if that was an earlier day.
export function when(time) {
  const date = new Date(time);
  const clock = date.toLocaleTimeString("en-GB");
  return date.toDateString() === new Date().toDateString() ? clock : `${day(date)} ${clock}`;
}
