// Ways through long lists. The place in a list is part of the address.

import { count, number } from "../lib/format.js";
import { remember, route } from "../lib/routes.js";
import { h } from "../lib/view.js";
import { buttonLink } from "./widgets.js";

export const PAGE_SIZE = 50;

/** How many items come before the page that is open. */
export const skipped = () => Math.max(0, Math.floor(Number(route.query.skip)) || 0);

/**
 * Turns the pages of a list whose length is known. Its buttons are never `disabled`, which would drop the focus.
 * @type {(skip: number, total: number, noun: string) => View}
 */
export function pager(skip, total, noun) {
  const turn = (/** @type {number} */ to) => remember({ skip: to > 0 ? String(to) : "" });
  /** @type {(label: string, isEnabled: boolean, to: number) => View} */
  const button = (label, isEnabled, to) =>
    h("button", { "aria-disabled": !isEnabled, onClick: () => isEnabled && turn(to) }, label);
  const pages = Math.ceil(total / PAGE_SIZE);
  const jump = h("input", {
    type: "number",
    "aria-label": "Page",
    min: 1,
    max: pages,
    // It is set only when it changes, so that a poll leaves a half-typed number alone.
    ".valueAsNumber": Math.floor(skip / PAGE_SIZE) + 1,
    onChange: (/** @type {ControlEvent} */ { target }) =>
      target.reportValidity() && turn((target.valueAsNumber - 1) * PAGE_SIZE),
  });
  const place =
    skip < total ? `${number(skip + 1)}–${number(Math.min(total, skip + PAGE_SIZE))}` : "Past the last";
  return h(
    "div.pager",
    h("span.muted.grow", { role: "status" }, `${place} of ${count(total, noun)}`),
    (pages > 1 || skip > 0) && [
      button("Previous", skip > 0, Math.min(skip - PAGE_SIZE, (pages - 1) * PAGE_SIZE)),
      jump,
      button("Next", skip + PAGE_SIZE < total, skip + PAGE_SIZE),
    ],
  );
}

/**
 * Links to the first page and the next of a list whose page token is the `page` of the address.
 * @param {string | undefined} next
 */
export function pageLinks(next) {
  const { page, query } = route;
  return (
    (query.page || next) &&
    h(
      "div.pager",
      query.page && buttonLink("First page", page, { ...query, page: "" }),
      next && buttonLink("Next page", page, { ...query, page: next }),
    )
  );
}
