// A user's own page: how to connect their client, their accounts, and their tools. It needs no role.

import { answerTo } from "../lib/answers.js";
import { api } from "../lib/api.js";
import { live } from "../lib/live.js";
import { remember } from "../lib/routes.js";
import { bound, component, h, ref } from "../lib/view.js";
import { Action } from "../parts/actions.js";
import { openDialog } from "../parts/dialog.js";
import { SearchBox } from "../parts/pickers.js";
import { toolList } from "../parts/tool-list.js";
import {
  card,
  chip,
  code,
  empty,
  failure,
  heading,
  labelled,
  shown,
  table,
  warning,
} from "../parts/widgets.js";

export const AccountPage = component((/** @type {Query} */ query) => {
  const accounts = answerTo((signal) => api("ListOwnAccounts", {}, signal));
  const tools = toolList(
    "ListOwnTools",
    () => ({ filter: query.filter }),
    (name) => h("span.mono", name),
  );
  function renew() {
    accounts.reload();
    tools.reload();
  }
  const onChange = (/** @type {string} */ filter) => remember({ filter, skip: "" });
  return () => [
    heading("My tools", `You are ${live.profile?.subject}.`),
    h(
      "div.halves",
      card("Your client", clientConfig()),
      card(
        "Connected accounts",
        shown(accounts, (reply) => accountList(reply, renew)),
      ),
    ),
    h("div.toolbar", SearchBox({ label: "Filter your tools", value: query.filter, onChange })),
    tools.draw(),
  ];
});

function clientConfig() {
  const { baseUrl, signedIn } = live.profile ?? {};
  if (!baseUrl) return failure("No worker is connected, so no client can connect now.");
  const headers = signedIn ? undefined : { Authorization: "Bearer YOUR_KEY" };
  const config = { mcpServers: { toolway: { type: "http", url: `${baseUrl}/mcp`, headers } } };
  return [
    h(
      "p",
      "Add this to your MCP client's config. ",
      signedIn ? "The client then asks you to sign in." : "Put your key in it.",
    ),
    code(JSON.stringify(config, null, 2)),
  ];
}

/** @type {(reply: Api.ListOwnAccountsResponse, renew: () => void) => View} */
function accountList({ accounts, unavailable }, renew) {
  /** @param {Api.Account} account */
  const row = ({ backend, name, state, stored, connected, mayConnect }) => [
    [h("strong", backend), name && h("div.muted", name)],
    chip(state, connected ? "ok" : stored ? "bad" : "idle"),
    h(
      "div.action",
      mayConnect &&
        Action({
          label: stored ? "Reconnect…" : "Connect…",
          run: (signal) => connect(backend, renew, signal),
          onlyReads: true,
        }),
      stored && Action({ label: "Disconnect…", run: () => disconnect(backend, renew) }),
    ),
  ];
  return [
    accounts.length > 0 && table(["Service", "State", ""], accounts, row, ({ backend }) => backend),
    unavailable.length > 0 && warning(`No worker answers for your account at ${unavailable.join(", ")}.`),
    !accounts.length && !unavailable.length && empty("None of your tools acts under an account of your own."),
  ];
}

/** @type {(backend: string, renew: () => void, signal: AbortSignal) => Promise<void>} */
async function connect(backend, renew, signal) {
  const { url, needsCode } = await api("ConnectAccount", { backend }, signal);
  const typed = ref("");
  async function run() {
    const code = typed.value.trim();
    if (needsCode && !code) throw new Error("Enter the code that the link's last page shows.");
    if (needsCode) await api("ConnectAccount", { backend, code });
    renew();
  }
  const link = () =>
    h("a", { href: url, target: "_blank", rel: "noreferrer" }, `Open the page for ${backend}`);
  const draw = () => [
    h("p", link(), " in a new tab, and then come back here. The link works once, for 10 minutes."),
    needsCode &&
      labelled("The code that its last page shows", h("input", { autocomplete: "off", ...bound(typed) })),
  ];
  openDialog(`Connect your ${backend} account`, draw, { label: "Done", run });
}

/** @type {(backend: string, renew: () => void) => void} */
function disconnect(backend, renew) {
  openDialog(
    `Disconnect your ${backend} account?`,
    () =>
      h(
        "p",
        `The gateway forgets your credential. Your agent cannot use ${backend} until you connect again.`,
      ),
    { label: "Disconnect", kind: "danger", run: () => api("DisconnectAccount", { backend }).then(renew) },
  );
}
