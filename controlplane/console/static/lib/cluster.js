// Arranges the control plane's overview for the pages. The control plane decides every `state`.

/** @typedef {ReturnType<typeof traffic>} Traffic */
/** @typedef {ReturnType<typeof memberOf>} Member */
/** @typedef {Api.BackendStatus & Traffic & {reports: Member["reports"]}} Backend */

export const RATES_KEPT = 60;

/** Worst first. */
const TONES = Object.entries({
  bad: ["down", "failing", "silent", "refused config", "missing"],
  warn: ["degraded", "erring", "draining"],
  idle: ["starting", "behind"],
  ok: ["ok"],
});

/** @param {string} state */
export const toneOf = (state) => TONES.find(([, states]) => states.includes(state))?.[0] ?? "warn";

/** @param {{state: string}} item */
const rank = ({ state }) => TONES.findIndex(([tone]) => tone === toneOf(state));

export const NO_CLUSTER = {
  version: "",
  store: "",
  controlPlanes: 0,
  degraded: "",
  /** @type {string[]} */
  scope: [],
  total: traffic([]),
  /** @type {Api.Problem[]} */
  problems: [],
  /** @type {Member[]} */
  members: [],
  /** @type {Backend[]} */
  backends: [],
  /** @type {Map<string, number[]>} The last rates of each backend, and under "" those of all together. */
  rates: new Map(),
};

/** @type {(overview: Api.Overview, rates: Map<string, number[]>) => typeof NO_CLUSTER} */
export function clusterOf({ status, problems, scope }, rates) {
  if (!status) return NO_CLUSTER;
  const { version, store, controlPlanes, degraded } = status;
  const members = membersOf(status);
  const reports = Map.groupBy(
    members.flatMap((member) => member.reports),
    (report) => report.name,
  );
  const backends = status.backends.map((backend) => ({
    ...backend,
    ...traffic(backend.traffic ? [backend.traffic] : []),
    reports: reports.get(backend.name) ?? [],
  }));
  const total = traffic(status.backends.flatMap((backend) => backend.traffic ?? []));
  return {
    ...{ version, store, controlPlanes, degraded, scope, total },
    problems: problems.toSorted((a, b) => Number(b.serious) - Number(a.serious)),
    members: members.sort((a, b) => rank(a) - rank(b) || a.title.localeCompare(b.title)),
    backends: backends.sort((a, b) => rank(a) - rank(b)),
    rates: new Map(
      [{ name: "", rate: total.rate }, ...backends].map(({ name, rate }) => [
        name,
        [...(rates.get(name) ?? []), rate].slice(-RATES_KEPT),
      ]),
    ),
  };
}

/**
 * Percentiles cannot be added up, so these are the highest among the reports.
 * @param {Api.BackendReport[]} reports
 */
function traffic(reports) {
  /** @param {"callsPerSecond" | "calls" | "faults" | "refused"} key */
  const sum = (key) => reports.reduce((total, report) => total + Number(report[key]), 0);
  /** @param {"p50Ms" | "p99Ms"} key */
  const highest = (key) => reports.reduce((most, report) => Math.max(most, report[key]), 0);
  return {
    rate: sum("callsPerSecond"),
    calls: sum("calls"),
    faults: sum("faults"),
    refused: sum("refused"),
    p50: highest("p50Ms"),
    p99: highest("p99Ms"),
  };
}

/**
 * Each member is titled by its host and port, and numbered where several share those. A team is told no host.
 * @param {Api.Status} status
 */
function membersOf({ members, silentMembers }) {
  const connected = members.flatMap(({ member, ...rest }) => (member ? { member, ...rest } : []));
  const dropped = silentMembers
    .filter(({ id }) => !connected.some(({ member }) => member.id === id))
    .map((member) => ({ member, version: "", state: "silent" }));
  const onOnePort = Map.groupBy([...connected, ...dropped], ({ member: { host, listen } }) =>
    host ? `${host}:${listen.split(":").at(-1)}` : listen,
  );
  return [...onOnePort].flatMap(([place, all]) =>
    all.map((each, index) => memberOf(each, all.length > 1 ? `${place} #${index + 1}` : place)),
  );
}

/**
 * @param {{member: Api.Member, version: string, state: string, report?: Api.Report}} status
 * @param {string} title
 */
function memberOf({ member, version, state, report }, title) {
  const reports = (report?.backends ?? []).map((each) => ({ ...each, worker: title }));
  const figures = traffic(state === "silent" ? [] : reports);
  const [sessions, index] = [report?.sessions ?? 0, report?.index];
  return { ...member, ...figures, title, version, state, reports, sessions, index };
}
