// Every tool, a page at a time. The control plane filters, so the page is as quick with any number.

import { api } from "./api.js";
import { h } from "./dom.js";
import { count, number } from "./format.js";
import { remember } from "./routes.js";
import { subjectPicker } from "./subjects.js";
import { backendPicker, empty, heading, hints, loader, searchBox, table, toolLink } from "./widgets.js";

const PAGE_SIZE = 50;

export async function catalogPage(query, signal) {
  const body = h("section.card");
  const filter = searchBox("Filter by words, or a pattern such as shop__get*", query.filter, restart);
  const backend = backendPicker(query.backend, restart);
  const who = await subjectPicker(signal, "Seen by", {
    wanted: query.as ?? "",
    extra: { "": "no filter" },
    onChange: restart,
  });
  // The token of each page up to the one shown.
  let tokens = [""];

  function restart() {
    remember({ filter: filter.value, backend: backend.value, as: who.value });
    tokens = [""];
    load();
  }

  async function turn(pages, button) {
    tokens = pages;
    await load();
    (body.querySelector(`[name=${button}]:enabled`) ?? body.querySelector("button:enabled"))?.focus();
  }

  const load = loader(body, signal, async (signal) => {
    const pages = tokens;
    const request = { filter: filter.value, backend: backend.value, subject: who.value, pageSize: PAGE_SIZE };
    const { tools, totalSize, nextPageToken } = await api(
      "ListTools",
      { ...request, pageToken: pages.at(-1) },
      signal,
    );
    if (!tools.length) return empty("No tool matches.");
    const first = (pages.length - 1) * PAGE_SIZE;
    const button = (name, enabled, to) =>
      h("button", { name, disabled: !enabled, onclick: () => turn(to, name) }, name);
    return [
      h(
        "div.pager",
        h(
          "span.muted.grow",
          { role: "status" },
          `${number(first + 1)}–${number(first + tools.length)} of ${count(totalSize, "tool")}`,
        ),
        button("Previous", first, pages.slice(0, -1)),
        button("Next", nextPageToken, [...pages, nextPageToken]),
      ),
      table(["Tool", "Description", "Hints"], tools.map(toolRow)),
    ];
  });
  load();
  return [heading("Catalog"), h("div.toolbar", filter, backend, who.element), body];
}

function toolRow(tool) {
  return [
    h("div.name", toolLink(tool.name), tool.method && h("div.muted.mono", `${tool.method} ${tool.path}`)),
    h("div.clamp", { dir: "auto" }, tool.description),
    hints(tool),
  ];
}
