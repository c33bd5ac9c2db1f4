// Three columns of boxes, joined by lines. Every box is as high as the next, so nothing is measured.

import { h } from "../lib/dom.js";
import { count, duration, number, rate } from "../lib/format.js";
import { toneOf } from "../lib/live.js";
import { href } from "../lib/routes.js";

// A box and its margins, as in pages.css.
const ROW_PIXELS = 62;
// More would not be readable. Those in trouble come first, then the busiest.
const MAX_ROWS = 8;

export function indexProgress(index) {
  if (!index) return "starting";
  const [done, size] = [index.downloadedBytes, index.downloadBytes].map(Number);
  if (done < size) return `downloading the model, ${Math.floor((100 * done) / size)}%`;
  return `${number(index.tools)} indexed, ${number(index.embedded)} embedded`;
}

export function clusterMap({ status, members, backends }) {
  const [workers, searchers] = ["worker", "retrieval"].map((role) =>
    members.filter((each) => each.role === role),
  );
  const [shownWorkers, shownSearchers] = [workers.slice(0, MAX_ROWS), searchers.slice(0, MAX_ROWS - 1)];
  const shownBackends = mostTelling(backends);
  const control = {
    state: status.degraded ? "degraded" : "ok",
    tone: status.degraded ? "bad" : "ok",
  };
  const missing = (title) => box({ state: "missing", tone: "bad" }, title, "none is connected");
  const columns = [
    [
      box(control, "Control plane", `${number(status.controlPlanes)} on ${status.store}`),
      ...(searchers.length
        ? shownSearchers.map((each) => box(each, "Search", indexProgress(each.index)))
        : [missing("Search")]),
    ],
    workers.length ? shownWorkers.map(workerBox) : [missing("Workers")],
    backends.length
      ? shownBackends.map(backendBox)
      : [
          box(
            { state: "", tone: "idle" },
            "Nothing is mounted",
            "Mount a backend",
            [],
            href("edit", { kind: "backends" }),
          ),
        ],
  ];
  const rows = Math.max(...columns.map((column) => column.length));
  const y = (column, row) => ((rows - columns[column].length) / 2 + row + 0.5) * ROW_PIXELS;
  const line = (kind, from, to) => h(`path.${kind}`, { d: `M0 ${from}C50 ${from} 50 ${to} 100 ${to}` });
  const lines = (paths) =>
    h(
      "svg",
      {
        viewBox: `0 0 100 ${rows * ROW_PIXELS}`,
        height: rows * ROW_PIXELS,
        preserveAspectRatio: "none",
        "aria-hidden": "true",
      },
      paths,
    );

  const links = shownWorkers.map((_, row) =>
    [control, ...shownSearchers].map((_, place) => line("link", y(0, place), y(1, row))),
  );
  const routes = shownWorkers.map((worker, row) =>
    shownBackends.map((backend, place) => {
      const report = worker.reports.find((each) => each.name === backend.name);
      const tone = report && (backend.error ? "bad" : toneOf(report.state));
      return report && line(`${tone}.${report.callsPerSecond ? "busy" : "still"}`, y(1, row), y(2, place));
    }),
  );
  const title = (text, shown, all) =>
    h("span.title", text, shown.length < all.length && ` · ${shown.length} of ${number(all.length)}`);
  return h(
    "div.scroll",
    h(
      "div.map",
      h("span.title", "Services"),
      h("span"),
      title("Workers", shownWorkers, workers),
      h("span"),
      title(h("a", { href: href("backends") }, "Backends"), shownBackends, backends),
      h("div", columns[0]),
      lines(links),
      h("div", columns[1]),
      lines(routes),
      h("div", columns[2]),
    ),
  );
}

/** Rates choose among the healthy ones but do not order them, or boxes would swap places at every poll. */
function mostTelling(backends) {
  const byNeed = backends.toSorted(
    (a, b) => Number(a.tone === "ok") - Number(b.tone === "ok") || (a.tone === "ok" ? b.rate - a.rate : 0),
  );
  const chosen = new Set(byNeed.slice(0, MAX_ROWS));
  return backends.filter((backend) => chosen.has(backend));
}

function box({ state, tone }, title, detail, figures = [], link = null) {
  return h(
    `${link ? "a" : "div"}.box.${tone}`,
    { href: link },
    h("span.dot"),
    h(
      "span.what",
      h("strong", title),
      h("span.muted", state && state !== "ok" && [h("b", state), " · "], detail),
    ),
    h(
      "span.figures",
      figures.map((figure) => h("span", figure)),
    ),
  );
}

function workerBox(worker) {
  return box(worker, worker.title, count(worker.sessions, "session"), [`${rate(worker.rate)}/s`]);
}

function backendBox(backend) {
  const figures = [`${rate(backend.rate)}/s`, backend.p99 ? `p99 ${duration(backend.p99)}` : ""];
  const detail = `${backend.kind} · ${count(backend.tools, "tool")}`;
  return box(backend, backend.name, detail, figures, href("backend", { name: backend.name }));
}
