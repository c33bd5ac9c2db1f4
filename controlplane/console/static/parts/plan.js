// What a change of the config would do, as a dry run reports it.

import { count, number } from "../lib/format.js";
import { h } from "../lib/view.js";
import { chip, withCode } from "./widgets.js";

// Bounds each list. Its count still says how long it is.
const MAX_LISTED = 100;
// A longer list of tools starts folded.
const TOOLS_OPEN = 10;
const SUBJECTS_NAMED = 20;
/** @type {Record<string, [string, string]>} The words and the tone for each effect of a rule. */
const EFFECTS = {
  added: ["now applies to", "warn"],
  removed: ["no longer applies to", "bad"],
  changed: ["has other terms for", "idle"],
};
/** @type {Record<string, string>} */
const VERB_TONES = { created: "ok", updated: "warn", deleted: "bad" };

/** @type {<Item>(items: Item[], draw: (item: Item) => View, total?: number) => View} */
function listed(items, draw, total = items.length) {
  const rows = items.slice(0, MAX_LISTED).map((item) => h("li", draw(item)));
  return h("ul.lines", rows, total > rows.length && h("li.muted", `and ${number(total - rows.length)} more`));
}

/** @type {(changes: Api.ResourceChange[], total?: number) => View} */
export function changeList(changes, total) {
  /** @param {Api.ResourceChange} change */
  const line = ({ kind, name, verb, fields }) => [
    chip(verb, VERB_TONES[verb]),
    ` ${kind}/${name} `,
    h("span.muted", fields.join(", ")),
  ];
  return listed(changes, line, total);
}

/** @type {(subjects: string[], total?: number) => View} */
export function who(subjects, total = subjects.length) {
  const others = total - SUBJECTS_NAMED;
  return h(
    "strong",
    subjects.slice(0, SUBJECTS_NAMED).join(", "),
    others > 0 && ` and ${count(others, "other")}`,
  );
}

/** @type {(verb: string, tone: string, tools: string[], total?: number) => View} */
function toolsThat(verb, tone, tools, total = tools.length) {
  return (
    total > 0 &&
    h(
      "details",
      { open: total <= TOOLS_OPEN },
      h("summary", chip(`${verb} ${count(total, "tool")}`, tone)),
      listed(tools, (tool) => h("span.mono", tool), total),
    )
  );
}

/** @param {Api.AccessChange} change */
const accessChange = ({ subjects, gained, lost, conditionsChanged, gainedBackends }) => [
  who(subjects),
  toolsThat("gains", "warn", gained),
  gainedBackends.length > 0 &&
    h(
      "p",
      chip(`gains tools of ${gainedBackends.join(", ")}`, "warn"),
      " Which ones is known once a worker has asked the server.",
    ),
  toolsThat("loses", "bad", lost),
  toolsThat("other conditions on", "idle", conditionsChanged),
];

/** @param {Api.RuleChange} change */
const ruleChange = ({ rule, effect, subjects, totalSubjects, tools, totalTools }) => [
  who(subjects, totalSubjects),
  h("span.muted", ` under ${rule}`),
  toolsThat(...EFFECTS[effect], tools, totalTools),
];

/**
 * `further` holds the effects that are not about tools, of which a dry run says nothing.
 * @type {(plan: Api.ApplyResponse | undefined, further?: View[]) => View}
 */
export function planReport(plan, further = []) {
  if (!plan?.changes.length) return h("p", "Nothing would change.");
  const effects = [...further, ...plan.accessChanges.map(accessChange), ...plan.ruleChanges.map(ruleChange)];
  return [
    changeList(plan.changes),
    h("h3", "Who gains or loses what"),
    effects.length
      ? h(
          "div.effects",
          listed(effects, (effect) => effect),
        )
      : h("p.muted", "Nobody gains or loses a tool."),
    plan.warnings.length > 0 && h("div.callout.warn", listed(plan.warnings, withCode)),
  ];
}
