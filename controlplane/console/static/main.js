// Signing in, the frame around the pages, and which page is shown.

import { session } from "./lib/api.js";
import { fill, h, patch } from "./lib/dom.js";
import { count, versionOf } from "./lib/format.js";
import { live, load, pollLater, watch, whenBack } from "./lib/live.js";
import { current, href } from "./lib/routes.js";
import { authorizeUrl, leaveForProvider, returnFromProvider } from "./lib/sign-in.js";
import { chip, failure, heading, labelled, stateChip } from "./lib/widgets.js";
import { accountPage } from "./pages/account.js";
import { approvalsPage } from "./pages/approvals.js";
import { backendPage, backendsPage } from "./pages/backends.js";
import { callsPage } from "./pages/calls.js";
import { catalogPage } from "./pages/catalog.js";
import { changesPage } from "./pages/changes.js";
import { configPage, editPage } from "./pages/config.js";
import { overviewPage } from "./pages/overview.js";
import { searchPage } from "./pages/search.js";
import { toolPage } from "./pages/tool.js";
import { versionsPage } from "./pages/versions.js";

const RETRY_MS = 2000;
const isAdmin = ({ role }) => Boolean(role);
const isUser = (profile) => profile.isUser;

// Each tab, whom it is for, and its pages. The tab leads to the first of them.
const TABS = [
  { title: "Overview", isFor: isAdmin, pages: { overview: overviewPage } },
  { title: "Backends", isFor: isAdmin, pages: { backends: backendsPage, backend: backendPage } },
  { title: "Catalog", isFor: isAdmin, pages: { catalog: catalogPage, tool: toolPage } },
  { title: "Search", isFor: isAdmin, pages: { search: searchPage } },
  { title: "Changes", isFor: isAdmin, pages: { changes: changesPage } },
  { title: "Calls", isFor: isAdmin, pages: { calls: callsPage } },
  { title: "Config", isFor: isAdmin, pages: { config: configPage, edit: editPage, versions: versionsPage } },
  { title: "My tools", isFor: isUser, pages: { account: accountPage } },
  {
    title: "Approvals",
    isFor: (profile) => profile.isUser || profile.role === "owner",
    pages: { approvals: approvalsPage },
  },
];

const brand = () => h("span.brand", h("img", { src: "logo.svg", alt: "", width: 26, height: 26 }), "toolway");
const ownTabs = () => TABS.filter((tab) => tab.isFor(live.profile));
const firstPage = (tab) => Object.keys(tab.pages)[0];
let signedIn = new AbortController();

function route() {
  const tab = ownTabs().find(({ pages }) => Object.hasOwn(pages, current().page));
  const [first] = ownTabs();
  return tab ? { tab, page: tab.pages[current().page] } : { tab: first, page: first.pages[firstPage(first)] };
}

async function signOut(reason = "") {
  signedIn.abort();
  session.end();
  document.body.classList.remove("stale");
  const [outcome, company] = [h("div.outcome", reason && failure(reason)), h("div.stack")];
  const refuse = (error) => fill(outcome, failure(error.message));
  const token = h("input", { type: "password", required: true, autocomplete: "current-password" });
  const form = h(
    "form.card.sign-in",
    h("h1", brand()),
    company,
    labelled("Admin token or your key", token),
    h("button.primary", "Sign in"),
    outcome,
    h("p.muted", "On the gateway's machine, ", h("code", "toolway admin-token"), " prints the admin token."),
  );
  form.onsubmit = (event) => {
    event.preventDefault();
    signInWith(token.value.trim()).catch(refuse);
  };
  fill(document.body, h("main", form));
  document.title = "Sign in · toolway";
  token.focus();
  const url = await authorizeUrl().catch(() => "");
  const onclick = () => leaveForProvider(url).catch(refuse);
  fill(
    company,
    url && h("button.primary", { type: "button", onclick }, "Continue with your company account"),
  );
}

async function signInWith(accessToken) {
  const refused = new Error("That is not the admin token, a read-only token or a user's key.");
  if (!/^[ -~]+$/.test(accessToken)) throw refused;
  session.start({ accessToken });
  await enter().catch((error) => {
    session.end();
    throw [401, 403].includes(error.status) ? refused : error;
  });
}

async function enter() {
  session.onRefused = () => {};
  await load();
  session.onRefused = () => signOut("Your token or sign-in is no longer valid.");
  signedIn.abort();
  signedIn = new AbortController();
  frame(signedIn.signal);
  pollLater();
}

function frame(signal) {
  const [bar, banner, main] = [h("header.bar"), h("div.outcome.pinned"), h("main")];
  const skip = h("button.skip", { onclick: () => main.querySelector("h1")?.focus() }, "Skip to the content");
  fill(document.body, skip, bar, banner, main);
  const drawFrame = () => {
    patch(bar, barContent());
    document.body.classList.toggle("stale", Boolean(live.fault));
    const since = `Showing what was known at ${live.time.toLocaleTimeString()}.`;
    patch(
      banner,
      live.fault && h("p.banner", { role: "alert" }, `The control plane does not answer. ${since}`),
    );
  };
  watch(signal, drawFrame);

  let shown;
  async function show() {
    shown?.abort();
    shown = new AbortController();
    const pageSignal = AbortSignal.any([signal, shown.signal]);
    const [{ page, tab }, { query }] = [route(), current()];
    document.title = `${query.name ?? tab.title} · toolway`;
    drawFrame();
    const content = await page(query, pageSignal).catch((error) => {
      if (error.lost) whenBack(pageSignal, show);
      return [heading(tab.title), failure(error.message)];
    });
    if (pageSignal.aborted) return;
    fill(main, content);
    (main.querySelector("[type=search]") ?? main.querySelector("h1")).focus({ preventScroll: true });
    scrollTo(0, 0);
  }
  addEventListener("hashchange", show, { signal });
  addEventListener("keydown", jumpToSearch, { signal });
  show();
}

function barContent() {
  const { role, subject } = live.profile;
  const pending = live.backends.filter((backend) => backend.pendingChange).length;
  const serious = live.problems.filter((problem) => problem.serious).length;
  const link = (tab) =>
    h(
      "a",
      { href: href(firstPage(tab)), "aria-current": tab === route().tab && "page" },
      tab.title,
      tab.title === "Changes" && pending > 0 && chip(pending, "warn"),
    );
  const health = serious
    ? { state: count(serious, "problem"), tone: "bad" }
    : { state: "Healthy", tone: "ok" };
  return [
    brand(),
    h("nav", { "aria-label": "Pages" }, ownTabs().map(link)),
    h(
      "span.muted.grow.figure",
      { title: subject },
      role ? `${role} · config ${versionOf(live.status.version)}` : "",
    ),
    h(
      "span",
      { role: "status" },
      role && stateChip(live.fault ? { state: "Offline", tone: "idle" } : health),
    ),
    h("button.quiet", { onclick: () => signOut() }, "Sign out"),
  ];
}

function jumpToSearch(event) {
  if (event.key !== "/" || event.ctrlKey || event.metaKey || event.target.matches("input, textarea, select"))
    return;
  event.preventDefault();
  const box = document.querySelector("input[type=search]");
  if (box instanceof HTMLElement) box.focus();
  else location.hash = href("search");
}

/** A control plane that is restarting is no reason to sign out. */
async function resume() {
  try {
    await returnFromProvider();
    await (session.token ? enter() : signOut());
  } catch (error) {
    if (!(error.lost && session.token)) return signOut(error.message);
    fill(document.body, h("main", failure(error.message)));
    setTimeout(resume, RETRY_MS);
  }
}

resume();
