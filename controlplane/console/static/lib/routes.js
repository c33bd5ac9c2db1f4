// Addresses of pages. All are fragments, so the console also works under a proxy's path prefix.

export function href(page, query = {}) {
  const given = new URLSearchParams(Object.entries(query).filter(([, value]) => value));
  return `#/${page}${given.size ? `?${given}` : ""}`;
}

export function current() {
  const [, page, query] = location.hash.match(/^#?\/?([^?]*)\??(.*)$/s);
  return { page: page || "overview", query: Object.fromEntries(new URLSearchParams(query)) };
}

/** Keeps a page's inputs in its address, so that Back and a shared link bring them back. */
export function remember(changes) {
  const { page, query } = current();
  history.replaceState(null, "", href(page, { ...query, ...changes }));
}

/** Draws the page again, from what the control plane says now. */
export const reload = () => dispatchEvent(new Event("hashchange"));
