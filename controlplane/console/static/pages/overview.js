// The first page: what is wrong, the totals, the map and the members.

import { count, number, versionOf } from "../lib/format.js";
import { isScoped, live } from "../lib/live.js";
import { component, h } from "../lib/view.js";
import { problemList, trafficTiles } from "../parts/health.js";
import { clusterMap, indexProgress, sessionsOf } from "../parts/map.js";
import { card, chip, heading, stateChip, table, tile } from "../parts/widgets.js";

export const OverviewPage = component(() => () => [
  heading(
    "Overview",
    isScoped() && `Your role covers ${live.scope.join(", ")}, and the console shows only that.`,
  ),
  problemList(live.problems),
  totals(),
  card("Live map", clusterMap()),
  live.members.length > 0 &&
    card("Members", table(["Member", "Role", "State", "Config", "Holds", "Labels"], live.members, memberRow)),
]);

function totals() {
  const workers = live.members.filter((member) => member.role === "worker");
  const tools = live.backends.reduce((sum, backend) => sum + backend.tools, 0);
  const sessions = workers.reduce((sum, worker) => sum + worker.sessions, 0);
  return h(
    "div.tiles",
    trafficTiles(live.total),
    tile("Tools", number(tools), `from ${count(live.backends.length, "backend")}`),
    !isScoped() && tile("Sessions", number(sessions), `on ${count(workers.length, "worker")}`),
  );
}

/** @param {import("../lib/cluster.js").Member} member */
const memberRow = (member) => [
  h("strong", member.title),
  member.role,
  stateChip(member.state),
  versionOf(member.version),
  member.role === "worker" ? sessionsOf(member) : indexProgress(member.index),
  Object.entries(member.labels)
    .sort()
    .map((label) => chip(label.join("="))),
];
