// A user's own page: how to connect their client, their accounts, and their tools. It needs no role.

import { h } from "../lib/dom.js";
import { live } from "../lib/live.js";
import { remember } from "../lib/routes.js";
import { card, code, empty, heading, searchBox } from "../lib/widgets.js";
import { toolList } from "./catalog.js";

export async function accountPage(query, signal) {
  const { subject, baseUrl, signedIn, isUser } = live.profile;
  if (!isUser)
    return [heading("My tools"), card(null, empty("This token is no user's, so it has no tools."))];
  const filter = searchBox("Filter your tools", query.filter, () => {
    remember({ filter: filter.value, skip: "" });
    tools.load();
  });
  const tools = toolList(signal, "ListOwnTools", () => ({ filter: filter.value }));
  tools.load();
  const server = {
    type: "http",
    url: `${baseUrl}/mcp`,
    headers: signedIn ? undefined : { Authorization: "Bearer YOUR_KEY" },
  };
  const client = [
    h(
      "p",
      "Add this to your MCP client's config. ",
      signedIn ? "The client then asks you to sign in." : "Put your key in it.",
    ),
    code(JSON.stringify({ mcpServers: { toolway: server } }, null, 2)),
  ];
  const accounts = signedIn
    ? h(
        "p",
        h("a", { href: `${baseUrl}/accounts` }, "See, connect and disconnect your accounts"),
        " at the backends that act in your name.",
      )
    : h(
        "p",
        "A backend that acts in your name has a tool ",
        h("code", "<backend>__connect"),
        ". Ask your assistant to call it.",
      );
  return [
    heading("My tools", `You are ${subject}.`),
    baseUrl
      ? h("div.halves", card("Your client", client), card("Connected accounts", accounts))
      : h("p.callout.bad", "No worker is connected, so no client can connect now."),
    h("div.toolbar", filter),
    tools.element,
  ];
}
