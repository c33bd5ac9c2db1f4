// The list of backends, and the page of one.

import { fileText } from "../forms/yaml.js";
import { answerTo } from "../lib/answers.js";
import { api, asInFile } from "../lib/api.js";
import { ago, count, duration, number, rate } from "../lib/format.js";
import { live, mayEdit, mayPlan, poll } from "../lib/live.js";
import { href, remember } from "../lib/routes.js";
import { component, h, watch } from "../lib/view.js";
import { Action } from "../parts/actions.js";
import { ChangeCard } from "../parts/change.js";
import { problemList, sparkline, trafficTiles } from "../parts/health.js";
import { PAGE_SIZE, pager, skipped } from "../parts/paging.js";
import { SearchBox } from "../parts/pickers.js";
import {
  backendLink,
  buttonLink,
  card,
  chip,
  code,
  empty,
  heading,
  shown,
  stateChip,
  table,
  tile,
} from "../parts/widgets.js";

/** @typedef {import("../lib/cluster.js").Backend} Backend */

const COLUMNS = [
  "Backend",
  "State",
  "Kind",
  "#Tools",
  "Trend",
  "#Calls/s",
  "#Failed, last minute",
  "#Median",
  "#p99",
];
const WORKER_COLUMNS = ["Worker", "State", "Replicas up", "#Calls/s", "#p99", "Last error"];

export const BackendsPage = component((/** @type {Query} */ query) => () => {
  const [wanted, skip] = [(query.filter ?? "").trim().toLowerCase(), skipped()];
  const found = live.backends.filter((backend) => backend.name.includes(wanted));
  const rows = found.slice(skip, skip + PAGE_SIZE);
  const onChange = (/** @type {string} */ filter) => remember({ filter, skip: "" });
  return [
    heading(
      "Backends",
      "Those in trouble come first.",
      mayPlan() && buttonLink("Mount a backend", "edit", { kind: "backends" }),
    ),
    h("div.toolbar", SearchBox({ label: "Filter by name", value: query.filter, onChange })),
    card(
      null,
      found.length
        ? [pager(skip, found.length, "backend"), table(COLUMNS, rows, backendRow, ({ name }) => name)]
        : empty(live.backends.length ? "No backend has such a name." : "Nothing is mounted yet."),
    ),
  ];
});

/** @param {Backend} backend */
const backendRow = (backend) => [
  h("strong", backendLink(backend.name)),
  [stateChip(backend.state), backend.pendingChange && chip("change waits", "warn")],
  backend.kind,
  h("a", { href: href("catalog", { backend: backend.name }) }, number(backend.tools)),
  sparkline(backend.name),
  rate(backend.rate),
  number(backend.faults),
  duration(backend.p50),
  duration(backend.p99),
];

export const BackendPage = component((/** @type {Query} */ { name = "" }) => {
  const stored = answerTo(async (signal) => {
    const [config, { changes }] = await Promise.all([
      asInFile("GetBackend", { name }, signal),
      api("ListChanges", { name }, signal),
    ]);
    return { config, past: changes.filter((change) => change.rejected || !change.pending) };
  });
  watch(() => live.version, stored.reload);

  /** @param {Json} config */
  function buttons(config) {
    const isFile = config.openapi && !/^https?:\/\//i.test(config.openapi);
    const run = () => api("RefreshBackend", { name }).then(poll);
    return [
      buttonLink("Browse its tools", "catalog", { backend: name }),
      buttonLink("Its calls", "calls", { backend: name, by: "tool" }),
      mayPlan() && buttonLink("Edit", "edit", { kind: "backends", name }),
      !isFile && Action({ label: "Refresh its tools", run, isAllowed: mayEdit(name), onlyReads: true }),
    ];
  }

  /** @param {Api.CatalogChange} change */
  const pastChange = (change) =>
    ChangeCard(
      { backend: name, change, settle: change.rejected ? stored.reload : undefined },
      `${change.id}/${change.rejected}`,
    );

  return () => {
    const backend = live.backends.find((each) => each.name === name);
    const config = stored.value?.config;
    return [
      heading(name, config?.description, config && buttons(config)),
      backend && figures(backend),
      shown(stored, ({ config, past }) => [configCard(config), past.map(pastChange)]),
    ];
  };
});

/** @param {Json} config */
function configCard(config) {
  const text = fileText("backends", config);
  const note = h("p.muted", "A name that starts with YOUR_ stands for a stored secret.");
  return card("Config", code(text), text.includes("env: YOUR_") && note);
}

/** @param {Backend} backend */
function figures(backend) {
  const { name, state, kind, tools, error, refreshTime, reports, skipped } = backend;
  const reasons = skipped.map((reason) => h("li", reason));
  return [
    problemList(live.problems.filter((problem) => problem.about === `backend ${name}`)),
    h(
      "div.tiles",
      tile("State", stateChip(state), kind),
      tile(
        "Tools",
        number(tools),
        error ? "its last reading failed" : refreshTime && `read ${ago(refreshTime)}`,
      ),
      trafficTiles(backend, name),
    ),
    card(
      "On each worker",
      reports.length ? table(WORKER_COLUMNS, reports, workerRow) : empty("No worker reports on it."),
    ),
    skipped.length > 0 &&
      card(
        null,
        h("details", h("summary", `${count(skipped.length, "operation")} left out`), h("ul.plain", reasons)),
      ),
  ];
}

/** @param {Backend["reports"][number]} report */
const workerRow = (report) => [
  h("strong", report.worker),
  stateChip(report.state),
  report.replicas ? `${report.healthyReplicas} of ${report.replicas}` : "–",
  rate(report.callsPerSecond),
  duration(report.p99Ms),
  report.lastError && [report.lastError, h("span.muted", ` ${ago(report.errorTime)}`)],
];
