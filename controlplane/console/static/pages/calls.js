// The call history: totals, a plot over time, use by team or tool, and the calls themselves.

import { answerTo } from "../lib/answers.js";
import { api } from "../lib/api.js";
import { capitalized, count, duration, local, number } from "../lib/format.js";
import { href, remember } from "../lib/routes.js";
import { bound, component, h, ref } from "../lib/view.js";
import { pageLinks } from "../parts/paging.js";
import { card, chip, code, empty, heading, labelled, shown, table, tile, warning } from "../parts/widgets.js";

/** @typedef {Awaited<ReturnType<typeof history>>} History */

/**
 * Each period, with the seconds of one bar of its plot and the number of bars.
 * @type {Record<string, [number, number]>}
 */
const PERIODS = { hour: [60, 60], day: [1800, 48], week: [10_800, 56], month: [43_200, 60] };
const GROUPINGS = ["group", "subject", "backend", "tool", "outcome"];
const OUTCOMES = ["", ..."ok error failed denied invalid unknown limited waiting cancelled".split(" ")];
const DEFAULTS = { period: "day", subject: "", backend: "", tool: "", outcome: "", by: "group" };
const PAGE_SIZE = 50;
const PLOT_HEIGHT = 100;

export const CallsPage = component((/** @type {Query} */ query) => {
  const answer = answerTo((signal) => history({ ...DEFAULTS, ...query }, signal));
  const filters = filterForm(query, answer.reload);
  return () => [
    heading("Calls", [
      answer.value && `As of ${local(answer.value.time)}. `,
      "The history keeps no arguments and no results.",
    ]),
    filters(),
    shown(answer, (found) => [
      gaps(found.coverage).map((gap) => warning(gap)),
      found.total?.usage && Number(found.total.usage.calls)
        ? report(found, found.total.usage, query)
        : card(null, empty("No call matches.")),
    ]),
  ];
});

/**
 * @param {typeof DEFAULTS & Query} inputs
 * @param {AbortSignal} signal
 */
async function history({ period, by, page, subject, tool, backend, outcome }, signal) {
  if (!Object.hasOwn(PERIODS, period))
    throw new Error(`The period is one of: ${Object.keys(PERIODS).join(", ")}.`);
  const [[step, bars], time] = [PERIODS[period], Date.now()];
  const start = (Math.floor(time / 1000 / step) + 1 - bars) * step * 1000;
  const filter = { since: new Date(start).toISOString(), subject, tool, backend, outcome };
  const [summary, { calls, nextPageToken }] = await Promise.all([
    api("SummarizeCalls", { filter, by, bucket: `${step}s` }, signal),
    api("ListCalls", { filter, pageSize: PAGE_SIZE, pageToken: page }, signal),
  ]);
  return { ...summary, calls, nextPageToken, by, time, start, step, bars };
}

/** @type {(query: Query, reload: () => void) => () => View} */
function filterForm(query, reload) {
  const inputs = Object.entries(DEFAULTS).map(
    ([key, usual]) => /** @type {const} */ ([key, ref(query[key] ?? usual)]),
  );
  const typed = Object.fromEntries(inputs);
  /** @type {(key: string, choices: string[]) => View} */
  const select = (key, choices) =>
    h(
      "select",
      bound(typed[key]),
      choices.map((value) => h("option", { value }, value || "any")),
    );
  /** @type {(key: string, placeholder?: string) => View} */
  const input = (key, placeholder) => h("input", { placeholder, ...bound(typed[key]) });
  function onSubmit(/** @type {Event} */ event) {
    event.preventDefault();
    remember({ ...Object.fromEntries(inputs.map(([key, { value }]) => [key, value.trim()])), page: "" });
    reload();
  }
  return () =>
    h(
      "form.filters",
      { onSubmit },
      labelled("The last", select("period", Object.keys(PERIODS))),
      labelled("Caller", input("subject", "ann or group:sales")),
      labelled("Backend", input("backend")),
      labelled("Tool", input("tool", "shop__get*")),
      labelled("Outcome", select("outcome", OUTCOMES)),
      labelled("Use by", select("by", GROUPINGS)),
      h("button.primary", "Show"),
    );
}

/** @param {Api.Coverage | undefined} coverage */
function gaps(coverage) {
  const lost = Number(coverage?.lostCalls)
    ? [`${count(coverage?.lostCalls ?? 0, "call")} did not reach the history or fit in it.`]
    : [];
  return [...(coverage?.missing ?? []), ...lost];
}

/** @type {(found: History, usage: Api.Usage, query: Query) => View} */
function report(found, usage, query) {
  const { by, series, keys, calls, nextPageToken } = found;
  const narrowed = (/** @type {string} */ key) =>
    href("calls", { ...query, page: "", ...(by === "group" ? { subject: `group:${key}` } : { [by]: key }) });
  /** @param {Api.UsageSeries} series */
  const usageRow = ({ key, usage }) => [
    key ? h("a", { href: narrowed(key) }, key) : h("span.muted", "none"),
    number(usage?.calls ?? 0),
    number(usage?.errors ?? 0),
    duration(usage?.p50Ms),
    duration(usage?.p99Ms),
  ];
  return [
    h(
      "div.tiles",
      tile("Calls", number(usage.calls)),
      tile("Not ok", number(usage.errors), "refusals included"),
      tile("Latency, p99", duration(usage.p99Ms), `median ${duration(usage.p50Ms)}`),
    ),
    card("Over time", plot(found)),
    card(
      `Use by ${by}`,
      table([capitalized(by), "#Calls", "#Not ok", "#Median", "#p99"], series, usageRow),
      keys > series.length && empty(`The busiest ${series.length} of ${number(keys)}.`),
    ),
    card(
      "Newest first",
      table(["Time", "Caller", "Tool", "Outcome", "#Took"], calls, callRow),
      pageLinks(nextPageToken),
    ),
  ];
}

/** @param {History} found */
function plot({ total, start, step, bars }) {
  const buckets = total?.buckets ?? [];
  const top = Math.max(...buckets.map((bucket) => Number(bucket.calls)));
  /** @param {Api.Usage} bucket */
  function bar({ startTime = "", calls, errors }) {
    const x = (Date.parse(startTime) - start) / 1000 / step + 0.1;
    const about = `${local(startTime)}: ${count(calls, "call")}, ${number(errors)} not ok`;
    return Object.entries({ for: calls, against: errors }).map(([kind, value]) => {
      const height = (PLOT_HEIGHT * Number(value)) / top;
      return h(`rect.${kind}`, { x, width: 0.8, y: PLOT_HEIGHT - height, height }, h("title", about));
    });
  }
  const span = step < 3600 ? count(step / 60, "minute") : count(step / 3600, "hour");
  const about = `The highest bar is ${count(top, "call")} in ${span}. Red is not ok.`;
  const box = {
    viewBox: `0 0 ${bars} ${PLOT_HEIGHT}`,
    preserveAspectRatio: "none",
    role: "img",
    "aria-label": about,
  };
  return [
    h("p.muted", about),
    h("svg.plot", box, buckets.map(bar)),
    h("div.pager.muted", h("span.grow", local(start)), h("span", "now")),
  ];
}

/** @param {Json} call An audit line. */
const callRow = (call) => [
  local(call.time),
  call.email || call.subject,
  h("details", h("summary.mono", call.name), code(JSON.stringify(call, null, 2))),
  [
    chip(call.outcome, call.outcome === "ok" ? "ok" : call.outcome === "waiting" ? "warn" : "bad"),
    call.reason && h("div.muted", call.reason),
  ],
  duration(call.ms),
];
