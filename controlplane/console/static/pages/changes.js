// Definitions that a backend changed, to read and then to accept or reject.

import { api } from "../lib/api.js";
import { live } from "../lib/live.js";
import { href } from "../lib/routes.js";
import { component, h } from "../lib/view.js";
import { ChangeCard } from "../parts/change.js";
import { queue } from "../parts/queue.js";
import { empty, heading } from "../parts/widgets.js";

export const ChangesPage = component((/** @type {Query} */ { backend: wanted }) => {
  async function waiting() {
    const backends = live.backends.filter((each) => each.pendingChange && (!wanted || each.name === wanted));
    backends.sort((a, b) => a.name.localeCompare(b.name));
    return new Map(backends.map((each) => [`${each.name}/${each.pendingChange}`, () => changeOf(each)]));
  }
  const list = queue({
    waiting,
    draw: (entry) =>
      ChangeCard({
        ...entry.item,
        verdict: entry.verdict,
        settle: (verdict) => Object.assign(entry, { verdict }),
      }),
    gone: "This no longer waits. If the backend changed again, the new change is at the end of the page.",
    none: () =>
      empty(
        "Nothing waits for review. A backend's changes wait here when it has ",
        h("code", "changes: review"),
        ".",
      ),
  });
  return () => [
    heading("Changes", [
      "Agents keep the old definitions until you accept the new ones.",
      wanted && [` These are only those of ${wanted}. `, h("a", { href: href("changes") }, "Show all.")],
    ]),
    list(),
  ];
});

/** @param {Api.BackendStatus} backend */
async function changeOf({ name, pendingChange }) {
  const { changes } = await api("ListChanges", { name });
  const change = changes.find((each) => each.id === pendingChange);
  return change && { backend: name, change };
}
