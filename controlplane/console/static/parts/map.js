// Three columns of boxes, joined by lines. Every box is as high as the next, so nothing is measured.

import { toneOf } from "../lib/cluster.js";
import { count, duration, number, rate } from "../lib/format.js";
import { isScoped, live, mayPlan } from "../lib/live.js";
import { href } from "../lib/routes.js";
import { h } from "../lib/view.js";

/** @typedef {import("../lib/cluster.js").Backend} Backend */
/** @typedef {import("../lib/cluster.js").Member} Member */

// A box and its margins, as in map.css.
const ROW_PIXELS = 62;
// More would not be readable. Those in trouble come first, then the busiest.
const MAX_ROWS = 8;

/** @param {Api.IndexReport | undefined} index */
export function indexProgress(index) {
  if (!index) return "starting";
  const [done, size] = [index.downloadedBytes, index.downloadBytes].map(Number);
  if (done < size) return `downloading the model, ${Math.floor((100 * done) / size)}%`;
  return `${number(index.tools)} indexed, ${number(index.embedded)} embedded`;
}

/**
 * A team is not told of sessions, which span all backends.
 * @param {Member} worker
 */
export const sessionsOf = (worker) => (isScoped() ? "" : count(worker.sessions, "session"));

export function clusterMap() {
  const allWorkers = live.members.filter((each) => each.role === "worker");
  const searchers = live.members.filter((each) => each.role === "retrieval").slice(0, MAX_ROWS - 1);
  const [workers, backends] = [allWorkers.slice(0, MAX_ROWS), mostTelling(live.backends)];
  const columns = [
    [controlBox(), ...(searchers.length ? searchers.map(searchBox) : [missingBox("Search")])],
    workers.length ? workers.map(workerBox) : [missingBox("Workers")],
    backends.length ? backends.map(backendBox) : [firstBackendBox()],
  ];
  const rows = Math.max(...columns.map((column) => column.length));
  /** @type {(column: number, row: number) => number} */
  const y = (column, row) => ((rows - columns[column].length) / 2 + row + 0.5) * ROW_PIXELS;

  const links = workers.map((_, row) =>
    [null, ...searchers].map((_, place) => line("link", y(0, place), y(1, row))),
  );
  const routes = workers.map((worker, row) =>
    backends.map((backend, place) => {
      const report = worker.reports.find((each) => each.name === backend.name);
      if (!report) return null;
      const tone = backend.error ? "bad" : toneOf(report.state);
      return line(`${tone}.${report.callsPerSecond ? "busy" : "still"}`, y(1, row), y(2, place));
    }),
  );
  return h(
    "div.scroll",
    h(
      "div.map",
      column("Services", columns[0], 0),
      lines(links, rows),
      column("Workers", columns[1], allWorkers.length),
      lines(routes, rows),
      column(h("a", { href: href("backends") }, "Backends"), columns[2], live.backends.length),
    ),
  );
}

/** @type {(title: View, boxes: View[], total: number) => View} */
const column = (title, boxes, total) => [
  h("span.title", title, boxes.length < total && ` · ${boxes.length} of ${number(total)}`),
  h("div", boxes),
];

/** @type {(kind: string, from: number, to: number) => View} */
const line = (kind, from, to) => h(`path.${kind}`, { d: `M0 ${from}C50 ${from} 50 ${to} 100 ${to}` });

/** @type {(paths: View[], rows: number) => View} */
function lines(paths, rows) {
  const height = rows * ROW_PIXELS;
  return h(
    "svg",
    { viewBox: `0 0 100 ${height}`, height, preserveAspectRatio: "none", "aria-hidden": "true" },
    paths,
  );
}

/**
 * Rates choose among the healthy ones but do not order them, or boxes would swap places at every poll.
 * @param {Backend[]} backends Those in trouble come first.
 */
function mostTelling(backends) {
  const troubled = backends.filter(({ state }) => state !== "ok");
  const busiest = backends.filter(({ state }) => state === "ok").sort((a, b) => b.rate - a.rate);
  const chosen = new Set([...troubled, ...busiest].slice(0, MAX_ROWS));
  return backends.filter((backend) => chosen.has(backend));
}

/** @param {{title: string, detail: string, state?: string, figures?: string[], link?: string}} box */
function box({ title, detail, state, figures = [], link }) {
  return h(
    `${link ? "a" : "div"}.box.${state ? toneOf(state) : "idle"}`,
    { href: link, key: link },
    h("span.dot"),
    h(
      "span.what",
      h("strong", title),
      h("span.muted", state && state !== "ok" && [h("b", state), detail && " · "], detail),
    ),
    h(
      "span.figures",
      figures.map((figure) => h("span", figure)),
    ),
  );
}

/** @param {string} title */
const missingBox = (title) => box({ title, detail: "none is connected", state: "missing" });

const controlBox = () =>
  box({
    title: "Control plane",
    detail: `${number(live.controlPlanes)} on ${live.store}`,
    state: live.degraded ? "degraded" : "ok",
  });

/** @param {Member} member */
const searchBox = ({ state, index }) => box({ title: "Search", detail: indexProgress(index), state });

/** @param {Member} worker */
const workerBox = (worker) =>
  box({ ...worker, detail: sessionsOf(worker), figures: [`${rate(worker.rate)}/s`] });

/** @param {Backend} backend */
const backendBox = ({ name, state, kind, tools, rate: perSecond, p99 }) =>
  box({
    title: name,
    state,
    detail: `${kind} · ${count(tools, "tool")}`,
    figures: [`${rate(perSecond)}/s`, p99 ? `p99 ${duration(p99)}` : ""],
    link: href("backend", { name }),
  });

const firstBackendBox = () =>
  box({
    title: "Nothing is mounted",
    detail: mayPlan() ? "Mount a backend" : "",
    link: mayPlan() ? href("edit", { kind: "backends" }) : undefined,
  });
