// The cluster's state, asked for again as often as workers report. The control plane decides every `state`.

import { api } from "./api.js";

const POLL_MS = 2000;
// A control plane that is frozen, not gone, shows as such after this long.
const PATIENCE_MS = 10_000;
export const HISTORY_POINTS = 60;

const STATES = {
  bad: ["down", "failing", "silent", "refused config"],
  warn: ["degraded", "erring", "draining"],
  idle: ["starting", "behind"],
  ok: ["ok"],
};
// Worst first.
const TONES = Object.keys(STATES);
const listeners = new Set();
let timer;

export const live = {
  /** Why the figures are stale, if they are. */
  fault: "",
  time: new Date(),
  profile: null,
  status: null,
  total: traffic([]),
  problems: [],
  members: [],
  backends: [],
  history: new Map(),
};

export const toneOf = (state) => TONES.find((tone) => STATES[tone].includes(state)) ?? "warn";

const holds = (scope, name) =>
  scope.some((entry) => (entry.endsWith("*") ? name.startsWith(entry.slice(0, -1)) : entry === name));

/** These two only choose which controls to offer. The control plane decides on each request. */
export const mayEdit = (name) => holds(live.profile.mayEdit, name);
export const mayPlan = () => live.profile.mayPlan.length > 0;

/** Calls `listener` now and after every poll, until `signal` aborts. */
export function watch(signal, listener) {
  if (signal.aborted) return;
  listeners.add(listener);
  signal.addEventListener("abort", () => listeners.delete(listener));
  listener(live);
}

/** Calls `retry` once, after the next poll that the control plane answers. */
export function whenBack(signal, retry) {
  const done = new AbortController();
  const since = live.time;
  watch(AbortSignal.any([signal, done.signal]), () => {
    if (live.time === since) return;
    done.abort();
    retry();
  });
}

export async function load() {
  const signal = AbortSignal.timeout(PATIENCE_MS);
  const profile = await api("GetProfile", {}, signal);
  if (profile.role) take(await api("GetOverview", {}, signal));
  Object.assign(live, { profile, fault: "", time: new Date() });
}

export async function poll() {
  try {
    if (!document.hidden) await load();
  } catch (error) {
    live.fault = error.message;
  }
  for (const listener of listeners) listener(live);
  pollLater();
}

export function pollLater() {
  clearTimeout(timer);
  timer = setTimeout(() => listeners.size && poll(), POLL_MS);
}

function take({ status, problems }) {
  const connected = new Set(status.members.map(({ member }) => member.id));
  const dropped = status.silentMembers.filter((member) => !connected.has(member.id));
  const onOnePort = Map.groupBy(
    [...status.members, ...dropped.map((member) => ({ member, version: "", state: "silent" }))],
    ({ member }) => `${member.host}:${member.listen.split(":").at(-1)}`,
  );
  const members = [...onOnePort].flatMap(([place, all]) =>
    all.map((member, index) => memberOf(member, all.length > 1 ? `${place} #${index + 1}` : place)),
  );
  const reports = Map.groupBy(
    members.flatMap((member) => member.reports),
    (report) => report.name,
  );
  const backends = status.backends.map((backend) => ({
    ...backend,
    ...traffic([backend.traffic]),
    tone: toneOf(backend.state),
    reports: reports.get(backend.name) ?? [],
  }));
  const total = traffic(status.backends.map((backend) => backend.traffic));
  const rates = [{ name: "", rate: total.rate }, ...backends];
  const past = (name) => live.history.get(name) ?? [];
  Object.assign(live, {
    status,
    total,
    problems: problems.toSorted((a, b) => b.serious - a.serious),
    members: members.sort((a, b) => worstFirst(a, b) || a.title.localeCompare(b.title)),
    backends: backends.sort(worstFirst),
    history: new Map(rates.map(({ name, rate }) => [name, [...past(name), rate].slice(-HISTORY_POINTS)])),
  });
}

const worstFirst = (a, b) => TONES.indexOf(a.tone) - TONES.indexOf(b.tone);

/** Percentiles cannot be added up, so these are the highest among the reports. */
function traffic(reports) {
  const highest = (key) => reports.reduce((most, report) => Math.max(most, report[key]), 0);
  const sum = (key) => reports.reduce((total, report) => total + Number(report[key]), 0);
  return {
    rate: sum("callsPerSecond"),
    calls: sum("calls"),
    faults: sum("faults"),
    refused: sum("refused"),
    p50: highest("p50Ms"),
    p99: highest("p99Ms"),
  };
}

function memberOf({ member, version, state, report }, title) {
  const reports = (report?.backends ?? []).map((each) => ({ ...each, worker: title }));
  const { sessions = 0, index } = report ?? {};
  const figures = traffic(state === "silent" ? [] : reports);
  return { ...member, ...figures, title, version, state, tone: toneOf(state), reports, sessions, index };
}
