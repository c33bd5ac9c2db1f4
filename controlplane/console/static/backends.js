// The list of backends, and the page of one.

import { api } from "./api.js";
import { changeCard } from "./changes.js";
import { h, patch } from "./dom.js";
import { ago, count, duration, number, rate } from "./format.js";
import { healthOf, live, poll, watch } from "./live.js";
import { trafficTiles } from "./overview.js";
import { href, remember } from "./routes.js";
import {
  action,
  backendLink,
  card,
  chip,
  code,
  empty,
  failure,
  heading,
  loader,
  problemList,
  searchBox,
  sparkline,
  stateChip,
  table,
  tile,
} from "./widgets.js";

// Bounds the rows that are drawn again at every poll. The filter reaches the rest.
const MAX_ROWS = 200;

export async function backendsPage(query, signal) {
  const body = h("section.card");
  const filter = searchBox("Filter by name", query.filter, () => {
    remember({ filter: filter.value });
    draw();
  });
  function draw() {
    const found = live.backends.filter((backend) => backend.name.includes(filter.value.trim().toLowerCase()));
    const columns = [
      "Backend",
      "State",
      "Kind",
      "#Tools",
      "Trend",
      "#Calls/s",
      "#Errors/s",
      "#Median",
      "#p99",
    ];
    const none = live.backends.length
      ? "No backend has such a name."
      : ["Mount one with ", h("code", "toolway add"), "."];
    patch(
      body,
      found.length ? table(columns, found.slice(0, MAX_ROWS).map(backendRow)) : empty(none),
      found.length > MAX_ROWS && empty(`The first ${MAX_ROWS} of ${number(found.length)}.`),
    );
  }
  watch(signal, draw);
  return [heading("Backends", "Those in trouble come first."), h("div.toolbar", filter), body];
}

function backendRow(backend) {
  return [
    h("strong", backendLink(backend.name)),
    [stateChip(backend), backend.pendingChange && chip("change waits", "warn")],
    backend.kind,
    h("a", { href: href("catalog", { backend: backend.name }) }, number(backend.tools)),
    sparkline(backend.name),
    rate(backend.rate),
    rate(backend.errors),
    duration(backend.p50),
    duration(backend.p99),
  ];
}

export async function backendPage({ name }, signal) {
  const config = await api("GetBackend", { name }, signal);
  const [body, changes] = [h("div.stack"), h("div.stack")];
  const loadChanges = loader(changes, signal, async (signal) =>
    (await api("ListChanges", { name }, signal)).changes.map((change) => changeCard(name, change)),
  );
  let known;
  watch(signal, () => {
    const backend = live.backends.find((each) => each.name === name);
    patch(body, backend ? figures(backend) : failure(`${name} is not mounted now.`));
    if (known !== live.status.version) loadChanges();
    known = live.status.version;
  });
  const isFile = config.openapi && !/^https?:\/\//i.test(config.openapi);
  const refresh = !isFile && action("Refresh its tools", () => api("RefreshBackend", { name }).then(poll));
  const browse = h("a.button", { href: href("catalog", { backend: name }) }, "Browse its tools");
  const settings = card("Config", code(JSON.stringify(config, withoutDefaults, 2)));
  return [heading(name, config.description, browse, refresh), body, changes, settings];
}

function withoutDefaults(_, value) {
  return value && (typeof value !== "object" || Object.keys(value).length) ? value : undefined;
}

function figures(backend) {
  const row = (report) => [
    h("strong", report.worker),
    stateChip(healthOf(report)),
    report.replicas ? `${report.healthyReplicas} of ${report.replicas}` : "–",
    rate(report.callsPerSecond),
    duration(report.p99Ms),
    [report.lastError, report.errorTime && h("span.muted", ` ${ago(report.errorTime)}`)],
  ];
  const columns = ["Worker", "State", "Replicas up", "#Calls/s", "#p99", "Last error"];
  const skipped = backend.skipped.map((reason) => h("li", reason));
  return [
    problemList(live.problems.filter((problem) => problem.about === `backend ${backend.name}`)),
    h(
      "div.tiles",
      tile("State", stateChip(backend), backend.kind),
      tile("Tools", number(backend.tools), `read ${ago(backend.refreshTime)}`),
      trafficTiles(backend, backend.name),
    ),
    card(
      "On each worker",
      backend.reports.length ? table(columns, backend.reports.map(row)) : empty("No worker reports on it."),
    ),
    skipped.length > 0 &&
      card(
        null,
        h("details", h("summary", `${count(skipped.length, "operation")} left out`), h("ul.plain", skipped)),
      ),
  ];
}
