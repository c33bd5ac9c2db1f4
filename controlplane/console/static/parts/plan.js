// What a change of the config would do, as a dry run reports it.

import { count, number } from "../lib/format.js";
import { h } from "../lib/view.js";
import { chip, withCode } from "./widgets.js";

// Bounds each list. Its count still says how long it is.
const MAX_LISTED = 100;
// A longer list of tools starts folded.
const TOOLS_OPEN = 10;
const SUBJECTS_NAMED = 20;
/** @type {Record<string, string>} */
const VERB_TONES = { created: "ok", updated: "warn", deleted: "bad" };

/** @type {<Item>(items: Item[], draw: (item: Item) => View) => View} */
function listed(items, draw) {
  return h(
    "ul.lines",
    items.slice(0, MAX_LISTED).map((item) => h("li", draw(item))),
    items.length > MAX_LISTED && h("li.muted", `and ${number(items.length - MAX_LISTED)} more`),
  );
}

/** @param {Api.ResourceChange[]} changes */
export function changeList(changes) {
  return listed(changes, ({ kind, name, verb, fields }) => [
    chip(verb, VERB_TONES[verb]),
    ` ${kind}/${name} `,
    h("span.muted", fields.join(", ")),
  ]);
}

/** @param {string[]} subjects */
function who(subjects) {
  const others = subjects.length - SUBJECTS_NAMED;
  return h(
    "strong",
    subjects.slice(0, SUBJECTS_NAMED).join(", "),
    others > 0 && ` and ${count(others, "other")}`,
  );
}

/** @type {(verb: string, tone: string, tools: string[]) => View} */
function toolsThat(verb, tone, tools) {
  return (
    tools.length > 0 &&
    h(
      "details",
      { open: tools.length <= TOOLS_OPEN },
      h("summary", chip(`${verb} ${count(tools.length, "tool")}`, tone)),
      listed(tools, (tool) => h("span.mono", tool)),
    )
  );
}

/** @param {Api.AccessChange} change */
const accessChange = ({ subjects, gained, lost, conditionsChanged }) => [
  who(subjects),
  toolsThat("gains", "warn", gained),
  toolsThat("loses", "bad", lost),
  toolsThat("other conditions on", "idle", conditionsChanged),
];

/** @type {(plan: Api.ApplyResponse | undefined, effect?: View) => View} `effect` is one that the plan omits. */
export function planReport(plan, effect) {
  if (!plan?.changes.length) return h("p", "Nothing would change.");
  const { changes, accessChanges, warnings } = plan;
  return [
    changeList(changes),
    h("h3", "Who gains or loses what"),
    effect,
    accessChanges.length > 0 && listed(accessChanges, accessChange),
    !accessChanges.length && !effect && h("p.muted", "Nobody gains or loses a tool."),
    warnings.length > 0 && h("div.callout.warn", listed(warnings, withCode)),
  ];
}
