// The bar around the pages, and which page is shown.

import { count, versionOf } from "./lib/format.js";
import { live } from "./lib/live.js";
import { href, route } from "./lib/routes.js";
import { component, focusSoon, h, onUnmounted, watch } from "./lib/view.js";
import { AccountPage } from "./pages/account.js";
import { ApprovalsPage } from "./pages/approvals.js";
import { BackendPage, BackendsPage } from "./pages/backends.js";
import { CallsPage } from "./pages/calls.js";
import { CatalogPage } from "./pages/catalog.js";
import { ChangesPage } from "./pages/changes.js";
import { ConfigPage } from "./pages/config.js";
import { EditPage } from "./pages/edit.js";
import { OverviewPage } from "./pages/overview.js";
import { SearchPage } from "./pages/search.js";
import { signOut } from "./pages/sign-in.js";
import { ToolPage } from "./pages/tool.js";
import { VersionsPage } from "./pages/versions.js";
import { dialog } from "./parts/dialog.js";
import { brand, card, chip, empty, heading, stateChip } from "./parts/widgets.js";

/**
 * @typedef {object} Tab
 * @property {string} title
 * @property {() => unknown} isOffered
 * @property {Record<string, (query: Query, key: number) => View>} pages The tab leads to the first of them.
 */

const isAdmin = () => live.profile?.role;
const isUser = () => live.profile?.isUser;

/** @type {Tab[]} */
const TABS = [
  { title: "Overview", isOffered: isAdmin, pages: { overview: OverviewPage } },
  { title: "Backends", isOffered: isAdmin, pages: { backends: BackendsPage, backend: BackendPage } },
  { title: "Catalog", isOffered: isAdmin, pages: { catalog: CatalogPage, tool: ToolPage } },
  { title: "Search", isOffered: isAdmin, pages: { search: SearchPage } },
  { title: "Changes", isOffered: isAdmin, pages: { changes: ChangesPage } },
  { title: "Calls", isOffered: isAdmin, pages: { calls: CallsPage } },
  {
    title: "Config",
    isOffered: isAdmin,
    pages: { config: ConfigPage, edit: EditPage, versions: VersionsPage },
  },
  { title: "My tools", isOffered: isUser, pages: { account: AccountPage } },
  {
    title: "Approvals",
    isOffered: () => isUser() || isAdmin() === "owner",
    pages: { approvals: ApprovalsPage },
  },
];

const pageName = () => route.page || (isAdmin() ? "overview" : "account");
const openTab = () => TABS.find(({ pages }) => Object.hasOwn(pages, pageName()));

export const Frame = component(() => {
  function opened() {
    document.title = `${route.query.name ?? openTab()?.title ?? "Not found"} · toolway`;
    scrollTo(0, 0);
    focusSoon(document, route.page === "search" ? "[type=search]" : "h1");
  }
  watch(() => route.visit, opened, { immediate: true });
  addEventListener("keydown", jumpToSearch);
  onUnmounted(() => removeEventListener("keydown", jumpToSearch));

  return () => [
    h("button.skip", { onClick: () => focusSoon(document, "h1") }, "Skip to the content"),
    Bar({}),
    live.fault &&
      h(
        "p.banner",
        { role: "alert" },
        `${live.fault} Showing what was known at ${live.time.toLocaleTimeString()}.`,
      ),
    h(
      live.fault ? "main.stale" : "main",
      route.notice && h("p.callout.ok", { role: "status" }, route.notice),
      page(),
    ),
    dialog(),
  ];
});

function page() {
  const tab = openTab();
  if (tab?.isOffered()) return tab.pages[pageName()](route.query, route.visit);
  const needs = tab?.isOffered === isAdmin ? "a role in the gateway's admins" : "a user's own key or sign-in";
  const why = tab ? `This page takes ${needs}.` : "The console has no page at this address.";
  return [heading(tab?.title ?? "Not found"), card(null, empty(why))];
}

const Bar = component(() => () => {
  const { role, subject } = live.profile ?? {};
  const pending = live.backends.filter((backend) => backend.pendingChange).length;
  const link = (/** @type {Tab} */ tab) =>
    h(
      "a",
      { href: href(Object.keys(tab.pages)[0]), "aria-current": tab === openTab() && "page" },
      tab.title,
      tab.title === "Changes" && pending > 0 && chip(pending, "warn"),
    );
  return h(
    "header.bar",
    brand(),
    h("nav", { "aria-label": "Pages" }, TABS.filter((tab) => tab.isOffered()).map(link)),
    h(
      "span.muted.grow.figure",
      { title: subject },
      role && [role, h("span.version", ` · config ${versionOf(live.version)}`)],
    ),
    h("span", { role: "status" }, role && health()),
    h("button.quiet", { onClick: () => signOut() }, "Sign out"),
  );
});

function health() {
  const serious = live.problems.filter((problem) => problem.serious).length;
  if (live.fault) return stateChip("Offline", "idle");
  return serious ? stateChip(count(serious, "problem"), "bad") : stateChip("Healthy", "ok");
}

/** @param {KeyboardEvent} event */
function jumpToSearch(event) {
  const isTyping = document.activeElement?.matches("input, textarea, select");
  if (event.key !== "/" || event.ctrlKey || event.metaKey || isTyping || document.querySelector("dialog"))
    return;
  event.preventDefault();
  if (document.querySelector("[type=search]")) focusSoon(document, "[type=search]");
  // Leaving an editor would lose what was typed into it.
  else if (isAdmin() && route.page !== "edit") location.hash = href("search");
}
