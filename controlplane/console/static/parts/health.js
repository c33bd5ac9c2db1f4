// How the cluster or one backend is doing: its problems and its traffic.

import { RATES_KEPT } from "../lib/cluster.js";
import { count, duration, number, rate, withLocalTimes } from "../lib/format.js";
import { live } from "../lib/live.js";
import { href } from "../lib/routes.js";
import { h } from "../lib/view.js";
import { backendLink, chip, tile, withCode } from "./widgets.js";

const PROBLEMS_SHOWN = 4;
// Bounds the rows that are drawn again at every poll.
const MAX_PROBLEMS = 200;

/** @param {Api.Problem} problem */
function problemRow({ about, problem, advice, serious }) {
  const backend = about.match(/^backend (.+)/)?.[1];
  const waits = !serious && live.backends.find((each) => each.name === backend)?.pendingChange;
  const tone = serious ? "bad" : "warn";
  return h(
    `li.callout.${tone}`,
    h(
      "p",
      chip(serious ? "Problem" : "Notice", tone),
      " ",
      h("strong", backend ? backendLink(backend) : about),
      " ",
      withLocalTimes(problem),
    ),
    h(
      "p.muted",
      withCode(advice),
      waits && [" ", h("a", { href: href("changes", { backend }) }, "Review its change here.")],
    ),
  );
}

/** @param {Api.Problem[]} problems */
export function problemList(problems) {
  const rows = problems.slice(0, MAX_PROBLEMS).map(problemRow);
  const [folded, omitted] = [problems.length - PROBLEMS_SHOWN, problems.length - MAX_PROBLEMS];
  const rest = [h("code", "toolway status"), ` also lists the last ${number(omitted)}.`];
  return h(
    "div.problems",
    h("ul", { "aria-label": "Problems" }, rows.slice(0, PROBLEMS_SHOWN)),
    folded > 0 &&
      h(
        "details",
        h("summary", count(folded, "other")),
        h("ul", rows.slice(PROBLEMS_SHOWN), omitted > 0 && h("li.muted", rest)),
      ),
  );
}

/** Calls a second, over the last polls. */
export function sparkline(backend = "") {
  const rates = live.rates.get(backend) ?? [];
  const top = Math.max(1, ...rates);
  const step = RATES_KEPT / Math.max(1, rates.length - 1);
  const points = rates.map(
    (value, at) => `${(at * step).toFixed(1)} ${(19 - (17 * value) / top).toFixed(1)}`,
  );
  const box = { viewBox: `0 0 ${RATES_KEPT} 20`, preserveAspectRatio: "none", "aria-hidden": "true" };
  return h("svg.spark", box, h("path", { d: `M${points.join("L") || "0 19"}` }));
}

/** @type {(traffic: import("../lib/cluster.js").Traffic, backend?: string) => View} */
export function trafficTiles({ rate: perSecond, calls, faults, refused, p50, p99 }, backend = "") {
  return [
    tile("Calls per second", rate(perSecond), sparkline(backend)),
    tile(
      "Failed, last minute",
      calls ? `${rate((100 * faults) / calls)}%` : "–",
      `${number(faults)} of ${number(calls)}`,
      refused > 0 && `; ${number(refused)} refused`,
    ),
    tile(
      "p99, last minute",
      duration(p99),
      p99 ? `${backend ? "" : "highest "}median ${duration(p50)}` : "no calls",
    ),
  ];
}
