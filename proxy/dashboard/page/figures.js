// What several panels read from /stats.

export const states = {
  cold: "computed afresh",
  prefix: "from engine memory",
  warm: "from disk",
  restart: "after a restart",
  unknown: "no count reported",
};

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
