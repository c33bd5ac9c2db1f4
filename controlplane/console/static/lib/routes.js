// Addresses of pages. All are fragments, so the console also works under a proxy's path prefix.

import { shallowReactive } from "./view.js";

/** The page that is open. `visit` counts the pages opened, and `notice` says what led to this one. */
export const route = shallowReactive({ ...read(), visit: 0, notice: "" });

function read() {
  const [page, ...rest] = location.hash.replace(/^#\/?/, "").split("?");
  /** @type {Query} */
  const query = shallowReactive(Object.fromEntries(new URLSearchParams(rest.join("?"))));
  return { page, query, address: location.hash };
}

/** Opens the page that the address names, anew. */
export function follow(notice = "") {
  Object.assign(route, read(), { visit: route.visit + 1, notice });
}

/** @type {(page: string, query?: Query) => string} */
export function href(page, query = {}) {
  const given = new URLSearchParams();
  for (const [key, value] of Object.entries(query)) if (value) given.set(key, value);
  return `#/${page}${given.size ? `?${given}` : ""}`;
}

/** @type {(address: string, notice: string) => void} */
export function go(address, notice) {
  history.pushState(null, "", address);
  follow(notice);
}

/**
 * Keeps a page's inputs in its address, so that Back and a shared link bring them back.
 * @param {Query} changes
 */
export function remember(changes) {
  const isLeaving = location.hash !== route.address;
  if (isLeaving) return;
  history.replaceState(null, "", href(route.page, Object.assign(route.query, changes)));
  route.address = location.hash;
}

addEventListener("hashchange", () => follow());
