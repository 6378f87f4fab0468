// What the page remembers in the browser.

// A browser may forbid storage; then a choice lasts until the page is reloaded.
function setting(storage, name) {
  const attempt = (action) => {
    try {
      return action(window[storage]);
    } catch {
      return null;
    }
  };
  let value = attempt((s) => s.getItem(name)) ?? "";
  return {
    get: () => value,
    set(next) {
      value = next;
      attempt((s) => (next ? s.setItem(name, next) : s.removeItem(name)));
    },
  };
}

export const key = setting("sessionStorage", "rekindle.key");
export const stepsFolded = setting("localStorage", "rekindle.stepsFolded");
export const theme = setting("localStorage", "rekindle.theme");
