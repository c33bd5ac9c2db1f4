// The call history: totals, a plot over time, use by team or tool, and the calls themselves.

import { api } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { count, duration, local, number } from "../lib/format.js";
import { href, reload } from "../lib/routes.js";
import { card, chip, code, empty, heading, labelled, pageLinks, table, tile } from "../lib/widgets.js";

// Each period, with the seconds of one bar of its plot and the number of bars.
const PERIODS = { hour: [60, 60], day: [1800, 48], week: [10_800, 56], month: [43_200, 60] };
const GROUPINGS = ["group", "subject", "backend", "tool", "outcome"];
const OUTCOMES = [
  "",
  "ok",
  "error",
  "failed",
  "denied",
  "invalid",
  "unknown",
  "limited",
  "waiting",
  "cancelled",
];
const PAGE_SIZE = 50;
const PLOT_HEIGHT = 100;

export async function callsPage(query, signal) {
  const { period = "day", by = "group", page = "", subject, tool, backend, outcome } = query;
  if (!Object.hasOwn(PERIODS, period))
    throw new Error(`The period is one of: ${Object.keys(PERIODS).join(", ")}.`);
  const [step, bars] = PERIODS[period];
  const start = (Math.floor(Date.now() / 1000 / step) + 1 - bars) * step * 1000;
  const filter = { since: new Date(start).toISOString(), subject, tool, backend, outcome };
  const [{ total, series, keys, coverage }, { calls, nextPageToken }] = await Promise.all([
    api("SummarizeCalls", { filter, by, bucket: `${step}s` }, signal),
    api("ListCalls", { filter, pageSize: PAGE_SIZE, pageToken: page }, signal),
  ]);
  const gaps = [...coverage.missing];
  if (Number(coverage.lostCalls))
    gaps.push(`${count(Number(coverage.lostCalls), "call")} did not reach the history or fit in it.`);
  const narrowed = (key) =>
    href("calls", { ...query, page: "", ...(by === "group" ? { subject: `group:${key}` } : { [by]: key }) });
  const row = ({ key, usage }) => [
    key ? h("a", { href: narrowed(key) }, key) : h("span.muted", "none"),
    number(usage.calls),
    number(usage.errors),
    duration(usage.p50Ms),
    duration(usage.p99Ms),
  ];
  return [
    heading("Calls", `As of ${local(Date.now())}. The history keeps no arguments and no results.`),
    filters({ ...query, period, by }),
    gaps.map((gap) => h("p.callout.warn", gap)),
    Number(total?.usage?.calls)
      ? [
          h(
            "div.tiles",
            tile("Calls", number(total.usage.calls)),
            tile("Not ok", number(total.usage.errors), "refusals included"),
            tile("Latency, p99", duration(total.usage.p99Ms), `median ${duration(total.usage.p50Ms)}`),
          ),
          card("Over time", plot(total.buckets, start, step, bars)),
          card(
            `Use by ${by}`,
            table(
              [by[0].toUpperCase() + by.slice(1), "#Calls", "#Not ok", "#Median", "#p99"],
              series.map(row),
            ),
            keys > series.length && empty(`The busiest ${series.length} of ${number(keys)}.`),
          ),
          card(
            "Newest first",
            table(["Time", "Caller", "Tool", "Outcome", "#Took"], calls.map(callRow)),
            pageLinks(page, nextPageToken),
          ),
        ]
      : card(null, empty("No call matches.")),
  ];
}

function filters(query) {
  const select = (name, choices) =>
    h(
      "select",
      { name },
      choices.map((value) => h("option", { value, selected: value === query[name] }, value || "any")),
    );
  const input = (name, placeholder) => h("input", { name, placeholder, value: query[name] });
  function onsubmit(event) {
    event.preventDefault();
    const next = href("calls", Object.fromEntries(new FormData(event.target)));
    if (next === location.hash) reload();
    else location.hash = next;
  }
  return h(
    "form.filters",
    { onsubmit },
    labelled("The last", select("period", Object.keys(PERIODS))),
    labelled("Caller", input("subject", "ann or group:sales")),
    labelled("Backend", input("backend")),
    labelled("Tool", input("tool", "shop__get*")),
    labelled("Outcome", select("outcome", OUTCOMES)),
    labelled("Use by", select("by", GROUPINGS)),
    h("button.primary", "Show"),
  );
}

function plot(buckets, start, step, bars) {
  const top = Math.max(...buckets.map((bucket) => Number(bucket.calls)));
  const bar = ({ startTime, calls, errors }) => {
    const x = (Date.parse(startTime) - start) / 1000 / step;
    const about = `${local(startTime)}: ${count(Number(calls), "call")}, ${number(errors)} not ok`;
    const part = (kind, value) => {
      const height = (PLOT_HEIGHT * value) / top;
      return h(
        `rect.${kind}`,
        { x: x + 0.1, width: 0.8, y: PLOT_HEIGHT - height, height },
        h("title", about),
      );
    };
    return [part("", calls), part("against", errors)];
  };
  const about = `The highest bar is ${count(top, "call")} in ${step < 3600 ? count(step / 60, "minute") : count(step / 3600, "hour")}. Red is not ok.`;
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

function callRow(call) {
  return [
    local(call.time),
    call.email || call.subject,
    h("details", h("summary.mono", call.name), code(JSON.stringify(call, null, 2))),
    [
      chip(call.outcome, { ok: "ok", waiting: "warn" }[call.outcome] ?? "bad"),
      call.reason && h("div.muted", call.reason),
    ],
    duration(call.ms),
  ];
}
