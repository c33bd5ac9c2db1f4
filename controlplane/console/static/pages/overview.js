// The first page: what is wrong, the totals, the map and the members.

import { h, patch } from "../lib/dom.js";
import { count, duration, number, rate, versionOf } from "../lib/format.js";
import { watch } from "../lib/live.js";
import { card, chip, heading, problemList, sparkline, stateChip, table, tile } from "../lib/widgets.js";
import { clusterMap, indexProgress } from "./map.js";

export async function overviewPage(_, signal) {
  const body = h("div.stack");
  watch(signal, (live) =>
    patch(body, problemList(live.problems), totals(live), card("Live map", clusterMap(live)), members(live)),
  );
  return [heading("Overview"), body];
}

export function trafficTiles({ rate: perSecond, calls, faults, refused, p50, p99 }, backend = "") {
  const share = calls ? `${rate((100 * faults) / calls)}%` : "–";
  return [
    tile("Calls per second", rate(perSecond), sparkline(backend)),
    tile(
      "Failed, last minute",
      share,
      `${number(faults)} of ${number(calls)}`,
      refused > 0 && `; ${number(refused)} refused`,
    ),
    tile("p99, last minute", duration(p99), `${backend ? "" : "highest "}median ${duration(p50)}`),
  ];
}

function totals({ total, backends, members }) {
  const sum = (items, key) => items.reduce((all, item) => all + item[key], 0);
  const workers = members.filter((member) => member.role === "worker");
  return h(
    "div.tiles",
    trafficTiles(total),
    tile("Tools", number(sum(backends, "tools")), `from ${count(backends.length, "backend")}`),
    tile("Sessions", number(sum(workers, "sessions")), `on ${count(workers.length, "worker")}`),
  );
}

function members({ members }) {
  const row = (member) => [
    h("strong", member.title),
    member.role,
    stateChip(member),
    versionOf(member.version),
    member.role === "worker" ? count(member.sessions, "session") : indexProgress(member.index),
    Object.entries(member.labels)
      .sort()
      .map((label) => chip(label.join("="))),
  ];
  return (
    members.length > 0 &&
    card("Members", table(["Member", "Role", "State", "Config", "Holds", "Labels"], members.map(row)))
  );
}
