// The cluster's state, asked for again as often as workers report, and summed up by backend.

import { api } from "./api.js";

const POLL_MS = 2000;
// A control plane that is frozen, not gone, shows as such after this long.
const PATIENCE_MS = 10_000;
export const HISTORY_POINTS = 60;

// Worst first.
const TONES = ["bad", "warn", "idle", "ok"];
const listeners = new Set();
let timer;

export const live = { fault: "", history: new Map() };

/** Calls `listener` now and after every poll, until `signal` aborts. */
export function watch(signal, listener) {
  listeners.add(listener);
  signal.addEventListener("abort", () => listeners.delete(listener));
  listener(live);
}

export async function poll() {
  try {
    if (!document.hidden) take(await api("GetOverview", {}, AbortSignal.timeout(PATIENCE_MS)));
  } catch (error) {
    live.fault = error.message;
  }
  for (const listener of listeners) listener(live);
  if (listeners.size) pollLater();
}

export function pollLater() {
  clearTimeout(timer);
  timer = setTimeout(() => listeners.size && poll(), POLL_MS);
}

export function take({ status, problems, readOnly }) {
  const onOnePort = Map.groupBy(
    status.members,
    ({ member }) => `${member.host}:${member.listen.split(":").at(-1)}`,
  );
  const members = [...onOnePort].flatMap(([place, all]) =>
    all.map((member, index) =>
      memberOf(member, all.length > 1 ? `${place} #${index + 1}` : place, status.version),
    ),
  );
  const reports = Map.groupBy(
    members.flatMap((member) => member.reports),
    (report) => report.name,
  );
  const backends = status.backends.map((backend) => backendOf(backend, reports.get(backend.name) ?? []));
  const total = traffic([...reports.values()].flat());
  const rates = [["", total.rate], ...backends.map((backend) => [backend.name, backend.rate])];
  const remembered = ([name, rate]) => [
    name,
    [...(live.history.get(name) ?? []), rate].slice(-HISTORY_POINTS),
  ];
  Object.assign(live, {
    status,
    readOnly,
    total,
    fault: "",
    time: new Date(),
    problems: problems.toSorted((a, b) => b.serious - a.serious),
    members: members.sort((a, b) => worstFirst(a, b) || a.title.localeCompare(b.title)),
    backends: backends.sort(worstFirst),
    history: new Map(rates.map(remembered)),
  });
}

const worstFirst = (a, b) => TONES.indexOf(a.tone) - TONES.indexOf(b.tone);

/** Percentiles cannot be added up, so these are the highest among the reports that have calls. */
export function traffic(reports) {
  const busy = reports.filter((report) => report.callsPerSecond);
  const highest = (key) =>
    (busy.length ? busy : reports).reduce((most, each) => Math.max(most, each[key]), 0);
  const sum = (key) => reports.reduce((total, report) => total + report[key], 0);
  return {
    rate: sum("callsPerSecond"),
    errors: sum("errorsPerSecond"),
    p50: highest("p50Ms"),
    p99: highest("p99Ms"),
  };
}

/** A backend as one worker sees it. */
export function healthOf(report) {
  if (report.healthyReplicas < report.replicas) {
    return report.healthyReplicas ? { state: "degraded", tone: "warn" } : { state: "down", tone: "bad" };
  }
  const failsMostly = report.errorsPerSecond > report.callsPerSecond / 2;
  return failsMostly ? { state: "erring", tone: "warn" } : { state: "ok", tone: "ok" };
}

function backendOf(backend, reports) {
  const own = backend.tried ? { state: "ok", tone: "ok" } : { state: "starting", tone: "idle" };
  const signs = [...reports.map(healthOf), backend.error ? { state: "failing", tone: "bad" } : own];
  return { ...backend, ...traffic(reports), ...signs.sort(worstFirst)[0], reports };
}

function memberOf({ member, version, rejection, report }, title, latest) {
  const reports = (report?.backends ?? []).map((each) => ({ ...each, worker: title }));
  const [, state, tone] = [
    [rejection, "refused config", "bad"],
    [report?.draining, "draining", "warn"],
    [version !== latest, "behind", "idle"],
    [report?.index?.degraded, "degraded", "warn"],
    [true, "ok", "ok"],
  ].find(([holds]) => holds);
  const { sessions = 0, index } = report ?? {};
  return { ...member, ...traffic(reports), title, version, state, tone, reports, sessions, index };
}
