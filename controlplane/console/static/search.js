// What `search_tools` gives a caller, with the scores and chains behind it.

import { api } from "./api.js";
import { h } from "./dom.js";
import { remember } from "./routes.js";
import { subjectPicker } from "./subjects.js";
import { backendPicker, chip, empty, heading, loader, searchBox, toolLink } from "./widgets.js";

const FEATURES_SHOWN = 8;
const VERBS = { creates: "creates", finds: "looks up", precedes: "supplies" };

export const supplied = (kind, argument) => (argument ? `${VERBS[kind] ?? kind} ${argument}` : "runs first");

export async function searchPage(query, signal) {
  const body = h("section.card");
  const task = searchBox("Describe a task, as an agent would", query.q, update);
  const backend = backendPicker(query.backend, update);
  const who = await subjectPicker(signal, "Search as", { wanted: query.as, onChange: update });

  function update() {
    remember({ q: task.value, backend: backend.value, as: who.value });
    load();
  }

  const load = loader(body, signal, async (signal) => {
    if (!task.value.trim() || !who.value)
      return empty("Type a task to see the tools that this caller's agent would get.");
    const request = { query: task.value, backend: backend.value, asSubject: who.value, explain: true };
    const { tools, degraded } = await api("ExplainSearch", request, signal);
    const best = Math.max(...tools.map((hit) => hit.score)) || 1;
    return [
      degraded && h("p.callout.warn", `Search is not at its best: ${degraded}`),
      tools.length
        ? h(
            "ol.hits",
            tools.map((hit) => hitRow(hit, best)),
          )
        : empty(`Nothing that ${who.value} may use matches.`),
    ];
  });
  load();
  return [heading("Search"), h("div.toolbar", task, backend, who.element), body];
}

function bar(start, share, kind = "") {
  const percent = (value) => `${(100 * value).toFixed(1)}%`;
  return h(
    "svg.meter",
    { "aria-hidden": "true" },
    h(`rect.${kind}`, { x: percent(start), width: percent(share), height: "100%" }),
  );
}

function hitRow({ name, score, description, requires, explanation }, best) {
  const step = ({ name, kind, supplies, alternative }) =>
    h(
      "li",
      toolLink(name),
      h("span.muted", supplied(kind, supplies), alternative && [", or ", toolLink(alternative)]),
    );
  return h(
    "li",
    h(
      "div.grow",
      h(
        "p",
        h("strong", toolLink(name)),
        " ",
        explanation?.exactName && chip("exact name", "ok"),
        !explanation && chip("prerequisite"),
      ),
      h("p", { dir: "auto" }, description),
      requires.length > 0 &&
        h(
          "ol.chain",
          { "aria-label": "Calling order" },
          requires.map(step),
          h("li.goal", h("span.mono", name)),
        ),
      explanation && reasons(explanation),
    ),
    h("div.score", h("span", score.toFixed(3)), bar(0, score / best)),
  );
}

function reasons({ terms, features }) {
  const strongest = Object.entries(features)
    .sort(([, a], [, b]) => Math.abs(b) - Math.abs(a))
    .slice(0, FEATURES_SHOWN);
  const row = ([name, weight]) => {
    const share = Math.abs(weight / (strongest[0][1] || 1)) / 2;
    return [
      h("span.mono", name),
      weight < 0 ? bar(0.5 - share, share, "against") : bar(0.5, share),
      h("span.figure", weight.toFixed(2)),
    ];
  };
  return h(
    "details",
    h("summary.muted", terms.length ? `Why: shares ${terms.join(", ")}` : "Why"),
    h("div.features", strongest.map(row)),
  );
}
