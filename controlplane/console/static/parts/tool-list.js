// Tools, a page at a time. The control plane filters, so the list is as quick with any number.

import { answerTo } from "../lib/answers.js";
import { api } from "../lib/api.js";
import { h } from "../lib/view.js";
import { PAGE_SIZE, pager, skipped } from "./paging.js";
import { card, empty, hints, shown, table, warning } from "./widgets.js";

/** @param {string[]} backends */
export const personalNotice = (backends) =>
  backends.length > 0 &&
  warning(
    `An agent also gets the tools that ${backends.join(", ")} lists for its user's own account. They are left out here. `,
    "A user sees their own, and an owner sees those of one chosen user, while a worker can list them.",
  );

/**
 * @param {"ListTools" | "ListOwnTools"} method
 * @param {() => {filter?: string, backend?: string, subject?: string}} request
 * @param {(name: string) => View} drawName
 */
export function toolList(method, request, drawName) {
  const answer = answerTo(async (signal) => {
    const [asked, skip] = [request(), skipped()];
    const reply = await api(method, { ...asked, skip, pageSize: PAGE_SIZE }, signal);
    return { ...reply, skip, isNarrowed: Object.values(asked).some(Boolean) };
  });
  /** @param {Api.ToolInfo} tool */
  const row = (tool) => [
    h("div.name", drawName(tool.name), tool.method && h("div.muted.mono", `${tool.method} ${tool.path}`)),
    h("div.clamp", { dir: "auto" }, tool.description.replace(/\s*\n\s*/g, " · ")),
    hints(tool),
  ];
  const draw = () =>
    card(
      null,
      shown(answer, ({ tools, totalSize, personalBackends, skip, isNarrowed }) => [
        personalNotice(personalBackends),
        totalSize
          ? [pager(skip, totalSize, "tool"), table(["Tool", "Description", "Hints"], tools, row)]
          : empty(isNarrowed ? "No tool matches." : "There are no tools yet."),
      ]),
    );
  return { draw, reload: answer.reload };
}
