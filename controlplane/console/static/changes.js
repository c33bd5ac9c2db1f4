// Definitions that a backend changed, to read and to accept.

import { api } from "./api.js";
import { fill, h } from "./dom.js";
import { ago, count } from "./format.js";
import { live, poll, watch } from "./live.js";
import { action, backendLink, card, chip, empty, heading, loader } from "./widgets.js";

// Bounds the requests of one page. The next backends move up as these are accepted.
const MAX_BACKENDS = 20;
// In a longer change, a diff is drawn when it is opened.
const DIFFS_OPEN = 10;
const KIND_TONES = { added: "ok", removed: "bad", changed: "warn" };
const LINE_KINDS = { "+": "added", "-": "removed", "@": "place" };

export async function changesPage(_, signal) {
  const body = h("div.stack");
  const waiting = () => live.backends.filter((backend) => backend.pendingChange);
  const load = loader(body, signal, async (signal) => {
    const cards = waiting()
      .slice(0, MAX_BACKENDS)
      .map(async ({ name }) => {
        const { changes } = await api("ListChanges", { name }, signal);
        return changes.filter((change) => change.pending).map((change) => changeCard(name, change));
      });
    if (cards.length) return Promise.all(cards);
    return card(
      null,
      empty(
        "Nothing waits for review. A backend's changes wait here when it has ",
        h("code", "changes: review"),
        ".",
      ),
    );
  });
  let known;
  watch(signal, () => {
    const ids = waiting()
      .map((backend) => `${backend.name}/${backend.pendingChange}`)
      .sort()
      .join();
    if (ids !== known) load();
    known = ids;
  });
  return [heading("Changes", "Agents keep the old definitions until you accept the new ones."), body];
}

export function changeCard(name, { id, time, pending, definitions }) {
  // With the id, a change that arrived after this one was drawn is refused, not accepted unread.
  const accept = () => api("AcceptChange", { name, id }).then(poll);
  return h(
    "section.card.change",
    h(
      "header",
      h(
        "h2",
        backendLink(name),
        ` changed ${count(definitions.length, "definition")} `,
        h("span.muted", ago(time)),
      ),
      pending ? action("Accept", accept, "primary") : chip("accepted"),
    ),
    definitions.map((definition) => diff(definition, pending && definitions.length <= DIFFS_OPEN)),
  );
}

function diff({ name, kind, diff: text }, open) {
  const lines = h("pre.diff", { tabindex: 0 });
  const line = (each) => h(`span.${LINE_KINDS[each[0]] ?? ""}`, each + "\n");
  const ontoggle = () => fill(lines, text.trimEnd().split("\n").map(line));
  return h(
    "details",
    { open, ontoggle },
    h("summary", chip(kind, KIND_TONES[kind]), " ", h("span.mono", name)),
    lines,
  );
}
