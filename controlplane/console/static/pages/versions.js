// Who changed the config and when, and going back to an earlier version.

import { action, dialog } from "../lib/actions.js";
import { api } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { local, number } from "../lib/format.js";
import { live, mayPlan, poll } from "../lib/live.js";
import { changeList, planReport } from "../lib/plan.js";
import { reload } from "../lib/routes.js";
import { card, empty, heading, pageLinks, table } from "../lib/widgets.js";

const PAGE_SIZE = 25;

export async function versionsPage({ page = "" }, signal) {
  const { versions, nextPageToken } = await api(
    "ListVersions",
    { pageSize: PAGE_SIZE, pageToken: page },
    signal,
  );
  const row = (version, index) => [
    h("strong", version.number),
    [version.author, h("div.muted", local(version.time)), h("div.muted", version.source)],
    [
      changeList(version.changes),
      version.totalChanges > version.changes.length && h("p.muted", `${number(version.totalChanges)} in all`),
    ],
    (page || index > 0) &&
      action(`Roll back to ${version.number}…`, () => preview(version.number), { allowed: mayPlan() }),
  ];
  return [
    heading("History of the config", "A rollback is a new version, so it can be undone as well."),
    card(
      null,
      versions.length
        ? table(["Version", "By", "Changes", "Undo"], versions.map(row))
        : empty("Nothing was changed yet."),
      pageLinks(page, nextPageToken),
    ),
  ];
}

async function preview(version) {
  const { result, revived, newest } = await api("Rollback", { number: version, validateOnly: true });
  const revive = h("input", { type: "checkbox" });
  async function run() {
    if (revived.length && !revive.checked) throw new Error("Tick the box to bring back what was revoked.");
    await api("Rollback", { number: version, newest, revive: revive.checked });
    await poll();
    reload();
  }
  const warning =
    revived.length > 0 &&
    h("label.callout.bad", revive, ` Bring back what was revoked: ${revived.join(", ")}`);
  const allowed = live.profile.mayEdit.length > 0;
  dialog(`Roll back to version ${version}?`, [planReport(result), warning], {
    label: "Roll back",
    run,
    allowed,
  });
}
