// The parts that several pages use.

import { fill, h } from "./dom.js";
import { count, withLocalTimes } from "./format.js";
import { HISTORY_POINTS, live, whenBack } from "./live.js";
import { current, href } from "./routes.js";

const TYPING_MS = 150;
const PROBLEMS_SHOWN = 4;
// Bounds the rows that are drawn again at every poll.
const MAX_PROBLEMS = 200;

export const chip = (text, tone = "") => h(`span.chip.${tone}`, text);
export const stateChip = ({ state, tone }) => h(`span.chip.${tone}`, h("span.dot"), state);
export const empty = (...text) => h("p.empty", text);
export const failure = (message) => h("p.callout.bad", { role: "alert" }, message);
export const code = (text) => h("pre", { tabindex: 0 }, text);
export const withCode = (text) => text.split("`").map((part, index) => (index % 2 ? h("code", part) : part));
export const toolLink = (name) => h("a.mono", { href: href("tool", { name, as: current().query.as }) }, name);
export const backendLink = (name) => h("a", { href: href("backend", { name }) }, name);
export const labelled = (text, ...controls) => h("label.labelled", h("span", text), controls);
export const card = (title, ...content) => h("section.card", title && h("h2", title), content);

export function heading(title, about, ...actions) {
  return h("header.heading", h("div", h("h1", { tabindex: -1 }, title), about && h("p", about)), actions);
}

export function hints(tool) {
  return [tool.readOnly && chip("read-only", "ok"), tool.destructive && chip("destructive", "bad")];
}

/** A column whose title starts with `#` holds numbers. */
export function table(columns, rows) {
  const kind = (column) => (columns[column].startsWith("#") ? ".figure" : "");
  const head = columns.map((title, column) =>
    h(`th${kind(column)}`, { scope: "col" }, title.replace("#", "")),
  );
  const body = rows.map((cells) =>
    h(
      "tr",
      cells.map((cell, column) =>
        h(`td${kind(column)}`, { "data-title": columns[column].replace("#", "") }, h("div", cell)),
      ),
    ),
  );
  return h("div.scroll", h("table", h("thead", h("tr", head)), h("tbody", body)));
}

export function tile(title, value, ...detail) {
  return h("div.tile", h("span.muted", title), h("strong", value), h("span.muted", detail));
}

/** Calls a second, over the last polls. */
export function sparkline(backend = "") {
  const rates = live.history.get(backend) ?? [];
  const top = Math.max(1, ...rates);
  const step = HISTORY_POINTS / Math.max(1, rates.length - 1);
  const points = rates.map(
    (value, index) => `${(index * step).toFixed(1)} ${(19 - (17 * value) / top).toFixed(1)}`,
  );
  const box = { viewBox: `0 0 ${HISTORY_POINTS} 20`, preserveAspectRatio: "none", "aria-hidden": "true" };
  return h("svg.spark", box, h("path", { d: `M${points.join("L") || "0 19"}` }));
}

export function problemList(problems) {
  const rows = problems.slice(0, MAX_PROBLEMS).map(({ about, problem, advice, serious }) => {
    const backend = about.match(/^backend (.+)/)?.[1];
    const waits = !serious && live.backends.find((each) => each.name === backend)?.pendingChange;
    return h(
      `li.callout.${serious ? "bad" : "warn"}`,
      h(
        "p",
        chip(serious ? "Problem" : "Notice", serious ? "bad" : "warn"),
        " ",
        h("strong", backend ? backendLink(backend) : about),
        " ",
        withLocalTimes(problem),
      ),
      h(
        "p.muted",
        withCode(advice),
        waits && [" ", h("a", { href: href("changes", { backend }) }, "Review its change here.")],
      ),
    );
  });
  const hidden = problems.length - PROBLEMS_SHOWN;
  return h(
    "div.problems",
    h("ul", { "aria-label": "Problems" }, rows.slice(0, PROBLEMS_SHOWN)),
    hidden > 0 && h("details", h("summary", count(hidden, "other")), h("ul", rows.slice(PROBLEMS_SHOWN))),
  );
}

/** Gives a function that fills `target` from `load(signal)`. Each call drops the answer to the one before. */
export function loader(target, pageSignal, load) {
  let latest;
  return async function again() {
    latest?.abort();
    latest = new AbortController();
    const signal = AbortSignal.any([pageSignal, latest.signal]);
    target.setAttribute("aria-busy", "true");
    const content = await load(signal).catch((error) => {
      if (error.lost) whenBack(signal, again);
      return failure(error.message);
    });
    if (!signal.aborted) fill(target, content).removeAttribute("aria-busy");
  };
}

export function searchBox(label, value, onChange) {
  let timer;
  const box = h("input.grow", {
    type: "search",
    "aria-label": label,
    placeholder: label,
    value,
    spellcheck: "false",
  });
  box.oninput = () => {
    clearTimeout(timer);
    timer = setTimeout(() => box.isConnected && onChange(), TYPING_MS);
  };
  return box;
}

/** A `value` that names no backend is kept, so that the page says so. */
export function backendPicker(value, onchange) {
  const names = [...new Set([...live.backends.map((backend) => backend.name), value])].filter(Boolean).sort();
  const options = names.map((name) => h("option", { selected: name === value }, name));
  return h(
    "select",
    { "aria-label": "Backend", onchange },
    h("option", { value: "" }, "All backends"),
    options,
  );
}

/** Links to the first page and the next of a list whose page token is the `page` of the address. */
export function pageLinks(token, next) {
  const { page, query } = current();
  const link = (label, to) => h("a.button", { href: href(page, { ...query, page: to }) }, label);
  return (token || next) && h("div.pager", token && link("First page", ""), next && link("Next page", next));
}
