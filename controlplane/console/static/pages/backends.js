// The list of backends, and the page of one.

import { action } from "../lib/actions.js";
import { api } from "../lib/api.js";
import { h, patch } from "../lib/dom.js";
import { ago, count, duration, number, rate } from "../lib/format.js";
import { live, mayEdit, mayPlan, poll, toneOf, watch } from "../lib/live.js";
import { href, reload, remember } from "../lib/routes.js";
import {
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
} from "../lib/widgets.js";
import { changeCard } from "./changes.js";
import { asInFile, fileText } from "./config.js";
import { trafficTiles } from "./overview.js";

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
      "#Failed, last minute",
      "#Median",
      "#p99",
    ];
    const none = live.backends.length ? "No backend has such a name." : "Nothing is mounted yet.";
    patch(
      body,
      found.length ? table(columns, found.slice(0, MAX_ROWS).map(backendRow)) : empty(none),
      found.length > MAX_ROWS && empty(`The first ${MAX_ROWS} of ${number(found.length)}.`),
    );
  }
  watch(signal, draw);
  return [
    heading(
      "Backends",
      "Those in trouble come first.",
      mayPlan() && h("a.button", { href: href("edit", { kind: "backends" }) }, "Mount a backend"),
    ),
    h("div.toolbar", filter),
    body,
  ];
}

function backendRow(backend) {
  return [
    h("strong", backendLink(backend.name)),
    [stateChip(backend), backend.pendingChange && chip("change waits", "warn")],
    backend.kind,
    h("a", { href: href("catalog", { backend: backend.name }) }, number(backend.tools)),
    sparkline(backend.name),
    rate(backend.rate),
    number(backend.faults),
    duration(backend.p50),
    duration(backend.p99),
  ];
}

export async function backendPage({ name }, signal) {
  const config = await api("GetBackend", { name }, signal);
  const [body, stored] = [h("div.stack"), h("div.stack")];
  const loadStored = loader(stored, signal, async (signal) => {
    const [{ changes }, settings] = await Promise.all([
      api("ListChanges", { name }, signal),
      asInFile("GetBackend", { name }, signal),
    ]);
    const past = changes.filter((change) => change.rejected || !change.pending);
    return [
      card(
        "Config",
        code(fileText("backends", settings)),
        h("p.muted", "A name that starts with YOUR_ stands for a stored secret."),
      ),
      past.map((change) => changeCard(name, change, change.rejected ? reload : null)),
    ];
  });
  let known;
  watch(signal, () => {
    const backend = live.backends.find((each) => each.name === name);
    patch(body, backend ? figures(backend) : failure(`${name} is not mounted now.`));
    if (known !== live.status.version) loadStored();
    known = live.status.version;
  });
  const isFile = config.openapi && !/^https?:\/\//i.test(config.openapi);
  const refresh = () => api("RefreshBackend", { name }).then(poll);
  const buttons = [
    h("a.button", { href: href("catalog", { backend: name }) }, "Browse its tools"),
    h("a.button", { href: href("calls", { backend: name, by: "tool" }) }, "Its calls"),
    mayPlan() && h("a.button", { href: href("edit", { kind: "backends", name }) }, "Edit"),
    !isFile && action("Refresh its tools", refresh, { allowed: mayEdit(name) }),
  ];
  return [heading(name, config.description, buttons), body, stored];
}

function figures(backend) {
  const row = (report) => [
    h("strong", report.worker),
    stateChip({ state: report.state, tone: toneOf(report.state) }),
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
      tile(
        "Tools",
        number(backend.tools),
        `${backend.error ? "could not be read" : "read"} ${ago(backend.refreshTime)}`,
      ),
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
