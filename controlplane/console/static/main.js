// Signing in, the frame around the pages, and which page is shown.

import { api, session } from "./api.js";
import { backendPage, backendsPage } from "./backends.js";
import { catalogPage } from "./catalog.js";
import { changesPage } from "./changes.js";
import { fill, h, patch } from "./dom.js";
import { count, versionOf } from "./format.js";
import { live, pollLater, take, watch } from "./live.js";
import { overviewPage } from "./overview.js";
import { current, href } from "./routes.js";
import { searchPage } from "./search.js";
import { toolPage } from "./tool.js";
import { chip, failure, heading, labelled, stateChip } from "./widgets.js";

// Each page, and the tab that it lies under.
const PAGES = new Map([
  ["overview", [overviewPage, "Overview"]],
  ["backends", [backendsPage, "Backends"]],
  ["backend", [backendPage, "Backends"]],
  ["catalog", [catalogPage, "Catalog"]],
  ["tool", [toolPage, "Catalog"]],
  ["search", [searchPage, "Search"]],
  ["changes", [changesPage, "Changes"]],
]);
const TABS = ["Overview", "Backends", "Catalog", "Search", "Changes"];

const brand = () => h("span.brand", h("img", { src: "logo.svg", alt: "", width: 26, height: 26 }), "toolway");
const route = () => PAGES.get(current().page) ?? PAGES.get("overview");
let signedIn = new AbortController();

function signOut(reason) {
  signedIn.abort();
  sessionStorage.removeItem("token");
  const outcome = h("div.outcome", reason && failure(reason));
  const token = h("input", { type: "password", required: true, autocomplete: "current-password" });
  const form = h(
    "form.card.sign-in",
    h("h1", brand()),
    labelled("Admin or read-only token", token),
    h("button.primary", "Sign in"),
    outcome,
    h(
      "p.muted",
      "It is the value of ",
      h("code", "TOOLWAY_ADMIN_TOKEN"),
      ", or else in the data folder: ",
      h("code", "toolway admin-token"),
    ),
  );
  form.onsubmit = (event) => {
    event.preventDefault();
    signIn(token.value.trim()).catch((error) => fill(outcome, failure(error.message)));
  };
  fill(document.body, h("main", form));
  document.title = "Sign in · toolway";
  token.focus();
}

async function signIn(token) {
  const refused = new Error("That is not the admin token or a read-only token.");
  if (!/^[ -~]+$/.test(token)) throw refused;
  const overview = await api("GetOverview", {}, null, token).catch((error) => {
    throw error.status === 401 ? refused : error;
  });
  take(overview);
  session.token = token;
  signedIn.abort();
  signedIn = new AbortController();
  frame(signedIn.signal);
  pollLater();
}

function frame(signal) {
  const [bar, banner, main] = [h("header.bar"), h("div.outcome"), h("main")];
  const skip = h("button.skip", { onclick: () => main.querySelector("h1")?.focus() }, "Skip to the content");
  fill(document.body, skip, bar, banner, main);
  const drawFrame = () => {
    patch(bar, barContent());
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
    const [[page, tab], { query }] = [route(), current()];
    document.title = `${query.name ?? tab} · toolway`;
    drawFrame();
    const content = await page(query, pageSignal).catch((error) => [heading(tab), failure(error.message)]);
    if (pageSignal.aborted) return;
    fill(main, content);
    (main.querySelector("[type=search]") ?? main.querySelector("h1")).focus();
  }
  addEventListener("hashchange", show, { signal });
  addEventListener("keydown", jumpToSearch, { signal });
  show();
}

function barContent() {
  const pending = live.backends.filter((backend) => backend.pendingChange).length;
  const serious = live.problems.filter((problem) => problem.serious).length;
  const link = (tab) =>
    h(
      "a",
      { href: href(tab.toLowerCase()), "aria-current": tab === route()[1] && "page" },
      tab,
      tab === "Changes" && pending > 0 && chip(pending, "warn"),
    );
  const health = serious
    ? { state: count(serious, "problem"), tone: "bad" }
    : { state: "Healthy", tone: "ok" };
  return [
    brand(),
    h("nav", { "aria-label": "Pages" }, TABS.map(link)),
    h("span.muted", `config ${versionOf(live.status.version)}`),
    live.readOnly && chip("read-only token"),
    h("span", { role: "status" }, stateChip(live.fault ? { state: "Offline", tone: "idle" } : health)),
    h("button.quiet", { onclick: () => signOut() }, "Sign out"),
  ];
}

function jumpToSearch(event) {
  if (event.key !== "/" || event.ctrlKey || event.metaKey || event.target.matches("input, textarea, select"))
    return;
  event.preventDefault();
  const box = document.querySelector("[type=search]");
  if (box) box.focus();
  else location.hash = href("search");
}

session.onRefused = () => signOut("The token is no longer valid.");
if (session.token) signIn(session.token).catch((error) => signOut(error.message));
else signOut();
