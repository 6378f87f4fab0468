// Reads the proxy's figures, again and again while the page is visible.

import { key } from "./settings.js";

// asHeader drops the invisible characters that come along with a pasted key, which no header can carry.
// A header holds bytes, and the proxy compares UTF-8.
const asHeader = (text) => String.fromCharCode(...new TextEncoder().encode(text.replace(/[\p{Cc}\u200b\ufeff]/gu, "").trim()));

async function read(path) {
  try {
    const headers = key.get() ? { "X-Api-Key": asHeader(key.get()) } : {};
    const response = await fetch(path, { headers, cache: "no-store", signal: AbortSignal.timeout(10e3) });
    if (response.ok) return { body: await response.json() };
    return { refused: response.status === 401 || response.status === 431 };
  } catch {
    return {};
  }
}

// poller calls heard with the body, or with refused set if the key is wrong, or with neither if there is no answer.
// It stops at a refusal. No answer to an earlier start, and so to an earlier key, is heard.
// An answer that takes the proxy long is asked for less often, up to longestPause.
export function poller(path, pauseMillis, heard, longestPause = pauseMillis) {
  let timer;
  let latest = 0;
  const stop = () => {
    clearTimeout(timer);
    return ++latest;
  };
  const start = async () => {
    const mine = stop();
    const began = performance.now();
    const answer = await read(path());
    if (mine !== latest) return;
    const pause = Math.min(Math.max(pauseMillis, 50 * (performance.now() - began)), longestPause);
    if (!answer.refused && !document.hidden) timer = setTimeout(start, pause);
    heard(answer);
  };
  return { start, stop };
}
