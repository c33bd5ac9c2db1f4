// Definitions that a backend changed, to read and then to accept or reject.

import { action, queue, verdictLine } from "../lib/actions.js";
import { api } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { count, local } from "../lib/format.js";
import { live, mayEdit, poll } from "../lib/live.js";
import { backendLink, card, chip, empty, heading } from "../lib/widgets.js";

// Bounds the requests of one page. The next backends are added as these are decided.
const MAX_BACKENDS = 20;
// In a longer change, a diff is drawn when it is opened.
const DIFFS_OPEN = 30;
const KIND_TONES = { added: "ok", removed: "bad", changed: "warn" };
const LINE_KINDS = { "+": "added", "-": "removed", "@": "place" };

export async function changesPage({ backend: wanted }, signal) {
  async function waiting() {
    const backends = live.backends.filter((each) => each.pendingChange && (!wanted || each.name === wanted));
    backends.sort((a, b) => a.name.localeCompare(b.name));
    return new Map(
      backends.slice(0, MAX_BACKENDS).map((each) => [`${each.name}/${each.pendingChange}`, each]),
    );
  }
  async function draw({ name, pendingChange }, settle) {
    const { changes } = await api("ListChanges", { name }, signal);
    const change = changes.find((each) => each.id === pendingChange);
    return change && changeCard(name, change, settle);
  }
  const none = card(
    null,
    empty(
      "Nothing waits for review. A backend's changes wait here when it has ",
      h("code", "changes: review"),
      ".",
    ),
  );
  const gone =
    "This no longer waits. If the backend changed again, the new change is at the end of the page.";
  return [
    heading("Changes", "Agents keep the old definitions until you accept the new ones."),
    queue(signal, { waiting, draw, none, gone }),
  ];
}

/** With `settle`, the card offers a decision. That names the change by its id, so no later one is taken. */
export function changeCard(name, { id, time, pending, rejected, definitions }, settle = null) {
  const diffs = definitions.map((each) => diff(each, settle && definitions.length <= DIFFS_OPEN));
  const isUnread = () => diffs.some((each) => !each.open && !each.querySelector("span.added, span.removed"));
  const openAll = () => {
    for (const each of diffs) each.open = true;
  };
  async function decide(method, verdict) {
    await api(method, { name, id });
    settle(verdict);
    await poll();
  }
  async function accept() {
    if (isUnread()) throw new Error("Open every definition first.");
    await decide("AcceptChange", `Accepted. Agents now get these definitions of ${name}.`);
  }
  const reject = () => decide("RejectChange", "Rejected. Agents keep the old definitions.");
  const allowed = mayEdit(name);
  return h(
    "section.card.change",
    h(
      "header",
      h(
        "h2",
        backendLink(name),
        ` changed ${count(definitions.length, "definition")} `,
        h("span.muted", local(time)),
      ),
      !pending && chip("accepted"),
      rejected && chip("rejected", "bad"),
      diffs.some((each) => !each.open) && h("button", { onclick: openAll }, "Open all"),
    ),
    diffs,
    settle && [
      h(
        "div.action",
        action("Accept", accept, { kind: "primary", allowed }),
        !rejected && action("Reject", reject, { allowed }),
      ),
      verdictLine(),
    ],
  );
}

function diff({ name, kind, diff: text }, open) {
  const lines = h("pre.diff.whole");
  const line = (each) => h(`span.${LINE_KINDS[each[0]] ?? ""}`, `${each}\n`);
  const draw = () => fill(lines, text.trimEnd().split("\n").map(line));
  if (open) draw();
  return h(
    "details",
    { open, ontoggle: draw },
    h("summary", chip(kind, KIND_TONES[kind]), " ", h("span.mono", name)),
    lines,
  );
}
