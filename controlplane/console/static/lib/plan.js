// What a change of the config would do, as a dry run reports it.

import { h } from "./dom.js";
import { count, number } from "./format.js";
import { chip } from "./widgets.js";

// Bounds each list. Its count still says how long it is.
const MAX_LISTED = 100;
const VERB_TONES = { created: "ok", updated: "warn", deleted: "bad" };

function listed(items, draw) {
  const more = items.length > MAX_LISTED && h("li.muted", `and ${number(items.length - MAX_LISTED)} more`);
  return h(
    "ul.lines",
    items.slice(0, MAX_LISTED).map((item) => h("li", draw(item))),
    more,
  );
}

export function changeList(changes) {
  return listed(changes, ({ kind, name, verb, fields }) => [
    chip(verb, VERB_TONES[verb]),
    ` ${kind}/${name} `,
    h("span.muted", fields.join(", ")),
  ]);
}

function accessChange({ subjects, gained, lost, conditionsChanged }) {
  const part = (verb, tone, tools) =>
    tools.length > 0 &&
    h(
      "details",
      { open: tools.length <= 10 },
      h("summary", chip(`${verb} ${count(tools.length, "tool")}`, tone)),
      listed(tools, (tool) => h("span.mono", tool)),
    );
  return [
    h("strong", subjects.join(", ")),
    part("gains", "warn", gained),
    part("loses", "bad", lost),
    part("other conditions on", "idle", conditionsChanged),
  ];
}

export function planReport({ changes, accessChanges, warnings }) {
  return [
    changes.length ? changeList(changes) : h("p", "Nothing would change."),
    h("h3", "Who gains or loses what"),
    accessChanges.length
      ? listed(accessChanges, accessChange)
      : h("p.muted", "Nobody gains or loses a tool."),
    warnings.length > 0 && h("div.callout.warn", listed(warnings, String)),
  ];
}
