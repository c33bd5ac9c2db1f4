// The small parts that several pages use. None has a state of its own.

import { toneOf } from "../lib/cluster.js";
import { href, route } from "../lib/routes.js";
import { h } from "../lib/view.js";

/** @type {(text: View, tone?: string) => View} */
export const chip = (text, tone = "idle") => h(`span.chip.${tone}`, text);
/** @type {(state: string, tone?: string) => View} */
export const stateChip = (state, tone = toneOf(state)) => chip([h("span.dot"), state], tone);
/** @param {View[]} text */
export const empty = (...text) => h("p.empty", text);
/** @param {string} message */
export const failure = (message) => message && h("p.callout.bad", { role: "alert" }, withCode(message));
/** @param {View[]} text */
export const warning = (...text) => h("p.callout.warn", text);
/** @param {string} text */
export const code = (text) => h("pre", { tabindex: 0 }, text);
/** @param {string} text */
export const withCode = (text) =>
  text.split(/`([^`]+)`/).map((part, at) => (at % 2 ? h("code", part) : part));
/** @param {string} name */
export const toolLink = (name) => h("a.mono", { href: href("tool", { name, as: route.query.as }) }, name);
/** @param {string} name */
export const backendLink = (name) => h("a", { href: href("backend", { name }) }, name);
/** @type {(text: string, page: string, query?: Query) => View} */
export const buttonLink = (text, page, query) => h("a.button", { href: href(page, query) }, text);
/** @type {(text: View, ...controls: View[]) => View} */
export const labelled = (text, ...controls) => h("label.labelled", h("span", text), controls);
/** @type {(title: View, ...content: View[]) => View} */
export const card = (title, ...content) => h("section.card", title && h("h2", title), content);

/** @type {(title: View, about?: View, ...actions: View[]) => View} */
export const heading = (title, about, ...actions) =>
  h(
    "header.heading",
    h("div", h("h1", { tabindex: -1 }, title), about && h("p", about)),
    h("div.action", actions),
  );

/** @type {(title: string, value: View, ...detail: View[]) => View} */
export const tile = (title, value, ...detail) =>
  h("div.tile", h("span.muted", title), h("strong", value), h("span.muted", detail));

/** @param {Api.ToolInfo} tool */
export const hints = (tool) => [
  tool.readOnly && chip("read-only", "ok"),
  tool.destructive && chip("destructive", "bad"),
  tool.personal && chip("personal"),
];

/**
 * @template Item
 * @param {string[]} columns A title that starts with `#` is that of numbers.
 * @param {Item[]} items
 * @param {(item: Item, index: number) => View[]} cellsOf
 * @param {(item: Item) => string} [keyOf] With it, the focus stays with a row that moves.
 */
export function table(columns, items, cellsOf, keyOf) {
  const titles = columns.map((title) => title.replace("#", ""));
  const kinds = columns.map((title) => (title.startsWith("#") ? ".figure" : ""));
  const head = titles.map((title, at) => h(`th${kinds[at]}`, { scope: "col" }, title));
  /** @type {(content: View, at: number) => View} */
  const cell = (content, at) => h(`td${kinds[at]}`, { "data-title": titles[at] }, h("div", content));
  const body = items.map((item, index) => h("tr", { key: keyOf?.(item) }, cellsOf(item, index).map(cell)));
  return h("div.scroll", h("table", h("thead", h("tr", head)), h("tbody", body)));
}

/**
 * Draws an answer, or why there is none. An answer that is being replaced stays, dimmed.
 * @template T
 * @param {import("../lib/answers.js").Answer<T>} answer
 * @param {(value: T) => View} draw
 */
export function shown({ value, error, isBusy }, draw) {
  const content = error ? failure(error) : value === undefined ? empty("Loading…") : draw(value);
  return h("div.stack", { "aria-busy": isBusy }, content);
}

export const brand = () =>
  h("span.brand", h("img", { src: "logo.svg", alt: "", width: 26, height: 26 }), "toolway");
