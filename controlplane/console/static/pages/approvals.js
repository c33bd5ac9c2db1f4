// The calls that wait for a person. An approver needs no role.

import { api, statusOf } from "../lib/api.js";
import { local, pretty } from "../lib/format.js";
import { live } from "../lib/live.js";
import { bound, component, h, ref } from "../lib/view.js";
import { Action } from "../parts/actions.js";
import { queue, verdictLine } from "../parts/queue.js";
import { chip, empty, heading, labelled } from "../parts/widgets.js";

// Bounds each poll.
const PAGE_SIZE = 50;

export const ApprovalsPage = component((/** @type {Query} */ { id }) => {
  async function waiting(/** @type {string[]} */ shown) {
    const { requests, nextPageToken } = await api("ListApprovalRequests", { id, pageSize: PAGE_SIZE });
    // A newer request may have pushed one that is shown to a later page.
    const beyond = nextPageToken ? shown.filter((id) => !requests.some((each) => each.id === id)) : [];
    requests.push(...(await Promise.all(beyond.map(withId))).flat());
    requests.sort((a, b) => Date.parse(a.createTime ?? "") - Date.parse(b.createTime ?? ""));
    return new Map(
      requests.filter((each) => each.state === "STATE_WAITING").map((each) => [each.id, async () => each]),
    );
  }
  const list = queue({
    waiting,
    draw: (entry) => RequestCard(entry),
    gone: "It no longer waits.",
    none: () => empty(live.profile?.isUser ? "No call waits for you." : "No call waits."),
  });
  const about = live.profile?.isUser
    ? "An approved call runs once, with exactly these arguments, when its agent sends it again."
    : "The admin token approves nothing. To decide, sign in as yourself.";
  return () => [heading("Approvals", about), list()];
});

/** @param {string} id */
async function withId(id) {
  try {
    return (await api("ListApprovalRequests", { id })).requests;
  } catch (error) {
    if (statusOf(error) === 404) return [];
    throw error;
  }
}

/** @param {Api.ApprovalRequestNeed} need */
const needLine = ({ rule, by, decidedBy }) =>
  h("li", `Rule ${rule}: `, decidedBy ? `approved by ${decidedBy}` : `needs ${by.join(" or ")}`);

const RequestCard = component(
  (/** @type {import("../parts/queue.js").Entry<Api.ApprovalRequest>} */ entry) => {
    const { id, tool, trial, email, subject, createTime, expireTime, needs, mayDecide } = entry.item;
    const [sent, reason] = [pretty(entry.item.arguments), ref("")];

    async function decide(/** @type {boolean} */ approve) {
      const { state } = await api("DecideApprovalRequest", { id, approve, reason: reason.value });
      const approved = state === "STATE_WAITING" ? "Approved. It still needs others." : "Approved.";
      entry.verdict = approve ? approved : "Denied.";
    }

    const controls = (/** @type {boolean} */ isDone) => [
      labelled("A reason for the agent, if you like", h("input", { readonly: isDone, ...bound(reason) })),
      h(
        "div.action",
        Action({ label: "Approve", run: () => decide(true), kind: "primary", isDone }),
        Action({ label: "Deny", run: () => decide(false), isDone }),
      ),
    ];

    return ({ verdict }) =>
      h(
        `section.card${verdict && ".settled"}`,
        h("header", h("h2.mono", tool), trial && chip("an admin's trial", "warn")),
        h("p", h("strong", email || subject), email && ` (${subject})`, ` asked at ${local(createTime)}.`),
        h("pre.whole", sent),
        h("ul.muted", needs.map(needLine), h("li", `It expires at ${local(expireTime)}.`)),
        mayDecide ? controls(Boolean(verdict)) : h("p.muted", "Someone else must decide on it."),
        verdictLine(verdict),
      );
  },
);
