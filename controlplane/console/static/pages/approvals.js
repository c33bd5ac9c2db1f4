// The calls that wait for a person. An approver needs no role.

import { action, queue, verdictLine } from "../lib/actions.js";
import { api } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { local, pretty } from "../lib/format.js";
import { live } from "../lib/live.js";
import { card, chip, empty, heading, labelled } from "../lib/widgets.js";

// Bounds each poll. Further requests are added as these are decided.
const PAGE_SIZE = 50;

export async function approvalsPage({ id }, signal) {
  async function waiting() {
    const { requests } = await api("ListApprovalRequests", { id, pageSize: PAGE_SIZE }, signal);
    return new Map(requests.filter((each) => each.state === "STATE_WAITING").map((each) => [each.id, each]));
  }
  const about = live.profile.isUser
    ? "An approved call runs once, with exactly these arguments, when its agent sends it again."
    : "The admin token approves nothing. To decide, sign in as yourself.";
  const none = card(null, empty("No call waits for you."));
  return [heading("Approvals", about), queue(signal, { waiting, draw, none, gone: "It no longer waits." })];
}

function draw(request, settle) {
  const reason = h("input");
  const decide = (approve) => async () => {
    const { state } = await api("DecideApprovalRequest", { id: request.id, approve, reason: reason.value });
    settle(
      approve ? (state === "STATE_WAITING" ? "Approved. It still needs others." : "Approved.") : "Denied.",
    );
  };
  const need = ({ rule, by, decidedBy }) =>
    h("li", `Rule ${rule}: `, decidedBy ? `approved by ${decidedBy}` : `needs ${by.join(" or ")}`);
  return h(
    "section.card",
    h("header", h("h2.mono", request.tool), request.trial && chip("an admin's trial", "warn")),
    h(
      "p",
      h("strong", request.email || request.subject),
      request.email && ` (${request.subject})`,
      ` asked at ${local(request.createTime)}.`,
    ),
    h("pre.whole", pretty(request.arguments)),
    h("ul.muted", request.needs.map(need), h("li", `It expires at ${local(request.expireTime)}.`)),
    request.mayDecide
      ? [
          labelled("A reason for the agent, if you like", reason),
          h(
            "div.action",
            action("Approve", decide(true), { kind: "primary" }),
            action("Deny", decide(false)),
          ),
        ]
      : h("p.muted", "Someone else must decide on it."),
    verdictLine(),
  );
}
