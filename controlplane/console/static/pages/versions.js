// Who changed the config and when, and going back to an earlier version.

import { answerTo } from "../lib/answers.js";
import { api } from "../lib/api.js";
import { local, number } from "../lib/format.js";
import { mayEditSomething, mayPlan, poll } from "../lib/live.js";
import { go, href } from "../lib/routes.js";
import { component, h, ref, ticked } from "../lib/view.js";
import { Action } from "../parts/actions.js";
import { openDialog } from "../parts/dialog.js";
import { pageLinks } from "../parts/paging.js";
import { changeList, planReport } from "../parts/plan.js";
import { card, empty, heading, shown, table } from "../parts/widgets.js";

const PAGE_SIZE = 25;
// A version that changed more resources starts folded.
const CHANGES_OPEN = 8;

export const VersionsPage = component((/** @type {Query} */ { page }) => {
  const answer = answerTo((signal) => api("ListVersions", { pageSize: PAGE_SIZE, pageToken: page }, signal));
  /** @type {(version: Api.Version, index: number) => View[]} */
  const row = (version, index) => [
    h("strong", version.number),
    [version.author, h("div.muted", local(version.time)), h("div.muted.wrap", version.source)],
    changesOf(version),
    (page || index > 0) &&
      mayPlan() &&
      Action({
        label: `Roll back to ${version.number}…`,
        run: (signal) => preview(version.number, signal),
        onlyReads: true,
      }),
  ];
  return () => [
    heading(
      "History of the config",
      "A rollback is a new version, so it can be undone as well. The numbers have gaps, because a backend's refresh takes one too.",
    ),
    card(
      null,
      shown(answer, ({ versions, nextPageToken }) => [
        versions.length
          ? table(["Version", "By", "Changes", ""], versions, row)
          : empty("Nothing was changed yet."),
        pageLinks(nextPageToken),
      ]),
    ),
  ];
});

/** @param {Api.Version} version */
function changesOf({ changes, totalChanges }) {
  const list = changeList(changes, totalChanges);
  return totalChanges > CHANGES_OPEN
    ? h("details", h("summary", `${number(totalChanges)} resources`), list)
    : list;
}

/** @type {(version: string, signal: AbortSignal) => Promise<void>} */
async function preview(version, signal) {
  const { result, revived, newest } = await api("Rollback", { number: version, validateOnly: true }, signal);
  const revive = ref(false);
  async function run() {
    if (revived.length && !revive.value) throw new Error("Tick the box to bring back what was revoked.");
    await api("Rollback", { number: version, newest, revive: revive.value });
    await poll();
    go(href("versions"), `Rolled back to version ${version}.`);
  }
  const draw = () => [
    planReport(result),
    revived.length > 0 &&
      h(
        "label.callout.bad",
        h("input", ticked(revive)),
        ` Bring back what was revoked: ${revived.join(", ")}`,
      ),
  ];
  openDialog(`Roll back to version ${version}?`, draw, {
    label: "Roll back",
    run,
    isAllowed: mayEditSomething(),
  });
}
