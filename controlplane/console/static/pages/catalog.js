// Every tool, a page at a time. The control plane filters, so the page is as quick with any number.

import { api } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { count, number } from "../lib/format.js";
import { live } from "../lib/live.js";
import { current, remember } from "../lib/routes.js";
import { subjectPicker } from "../lib/subjects.js";
import { backendPicker, empty, heading, hints, loader, searchBox, table, toolLink } from "../lib/widgets.js";

const PAGE_SIZE = 50;

export async function catalogPage(query, signal) {
  const filter = searchBox("Filter by words, a path, or a pattern such as shop__get*", query.filter, restart);
  const backend = backendPicker(query.backend, restart);
  const who = await subjectPicker(signal, "Seen by", {
    wanted: query.as ?? "",
    extra: { "": "no filter" },
    onChange: restart,
  });
  const tools = toolList(signal, "ListTools", () => ({
    filter: filter.value,
    backend: backend.value,
    subject: who.value,
  }));

  function restart() {
    remember({ filter: filter.value, backend: backend.value, as: who.value, skip: "" });
    tools.load();
  }

  tools.load();
  return [heading("Catalog"), h("div.toolbar", filter, backend, who.element), tools.element];
}

export function personalNotice(backends) {
  const text = `An agent also gets the tools that ${backends.join(", ")} lists for its user's own account. They are left out here.`;
  return backends.length > 0 && h("p.callout.warn", text);
}

/** Gives `{element, load}`. The place in the list is the `skip` of the address. */
export function toolList(signal, method, request) {
  const element = h("section.card");

  async function turn(skip, control) {
    remember({ skip });
    await load();
    (element.querySelector(`[name=${control}]:enabled`) ?? element.querySelector("button:enabled"))?.focus();
  }

  const load = loader(element, signal, async (signal) => {
    const skip = Number(current().query.skip ?? 0);
    const { tools, totalSize, personalBackends } = await api(
      method,
      { ...request(), skip, pageSize: PAGE_SIZE },
      signal,
    );
    const notice = personalNotice(personalBackends);
    if (!totalSize) return [notice, empty("No tool matches.")];
    const button = (name, enabled, to) =>
      h("button", { name, disabled: !enabled, onclick: () => turn(to, name) }, name);
    const pages = Math.ceil(totalSize / PAGE_SIZE);
    const jump = h("input", {
      type: "number",
      name: "Page",
      "aria-label": "Page",
      min: 1,
      max: pages,
      value: Math.floor(skip / PAGE_SIZE) + 1,
    });
    jump.onchange = () => jump.reportValidity() && turn(Math.max(0, jump.value - 1) * PAGE_SIZE, "Page");
    const place = `${tools.length ? `${number(skip + 1)}–${number(skip + tools.length)}` : "Past the last"} of ${count(totalSize, "tool")}`;
    return [
      notice,
      h(
        "div.pager",
        h("span.muted.grow", { role: "status" }, place),
        button("Previous", skip, Math.max(0, skip - PAGE_SIZE)),
        jump,
        button("Next", skip + PAGE_SIZE < totalSize, skip + PAGE_SIZE),
      ),
      table(["Tool", "Description", "Hints"], tools.map(toolRow)),
    ];
  });
  return { element, load };
}

function toolRow(tool) {
  const isOwnList = current().page === "account" || !live.profile.role;
  return [
    h(
      "div.name",
      isOwnList ? h("span.mono", tool.name) : toolLink(tool.name),
      tool.method && h("div.muted.mono", `${tool.method} ${tool.path}`),
    ),
    h("div.clamp", { dir: "auto" }, tool.description.replace(/\s*\n\s*/g, " · ")),
    hints(tool),
  ];
}
