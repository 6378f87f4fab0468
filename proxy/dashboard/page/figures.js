// What several panels read from /stats.

// The rows of the figures. A restart is one of two, by whether it was restored.
export const rows = {
  cold: "computed afresh",
  prefix: "from engine memory",
  warm: "from disk",
  restart: "restored after a restart",
  unrestored: "computed after a restart",
  unknown: "no count reported",
};

export const rowName = (row) => (row === "unrestored" ? "not restored" : row);

export const rowOf = (request) => (request.not_restored ? "unrestored" : request.state);

// figuresOf takes /stats, one of its days, or one of its by_context.
export const figuresOf = ({ states, restarts }, row) => ({ restart: restarts.restored, unrestored: restarts.not_restored })[row] ?? states[row];

// untimed counts the whole, successful replies whose first token nothing told.
export const untimed = (figures) => figures.count - figures.timed - figures.failed - figures.cancelled;

// lacksPrice reports whether the store has served tokens, and none of them has a price yet.
export const lacksPrice = (saved) => saved.unpriced_restored_tokens > 0 && saved.disk_ms === 0;

export const total = (stats, field) => Object.values(stats.states).reduce((sum, figures) => sum + figures[field], 0);

// finished are this run's requests and then the last of the run before, newest first.
export const finished = (stats) => [...stats.recent, ...stats.earlier];

// savesNothing reports whether no engine that is up keeps its KV.
export function savesNothing({ models }) {
  const up = models.filter((model) => model.state === "running");
  return up.length > 0 && up.every((model) => model.not_saving);
}

// shares lists the tenants' use of the disk. A tenant is told only its own.
export function shares(stats) {
  if (stats.tenant) return [{ tenant: stats.tenant, bytes: stats.cache.bytes, quota: stats.cache.max_bytes }];
  return Object.entries(stats.tenants ?? {}).map(([tenant, usage]) => ({ tenant, ...usage }));
}

// Eviction frees whole blocks and snapshots, so a full quota still has some room.
export const isFull = ({ bytes, quota }) => quota > 0 && bytes >= 0.75 * quota;
