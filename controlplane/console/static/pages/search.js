// What `search_tools` gives a caller, with the scores and chains behind it.

import { api } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { remember } from "../lib/routes.js";
import { subjectPicker } from "../lib/subjects.js";
import { backendPicker, chip, empty, heading, loader, searchBox, toolLink } from "../lib/widgets.js";
import { personalNotice } from "./catalog.js";

const FEATURES_SHOWN = 8;
// The most that the retrieval service gives.
const MAX_HITS = 200;
// The features whose names do not speak for themselves. docs/search/ranking.md describes them all.
const MEANINGS = {
  bm25: "shares words with the query",
  resource_bm25: "a sibling tool shares words",
  backend_bm25: "a tool of its backend shares words",
  rarest: "has the query's rarest word",
  name_cosine: "its name is close in meaning",
  text_cosine: "its description is close in meaning",
  best_cosine: "its name or description is close",
  best_squared: "its name or description is very close",
  resource_cosine: "a sibling tool is close in meaning",
  backend_cosine: "its backend is close in meaning",
  word_cosine: "one word of the query is close",
  mean_word_cosine: "all words of the query are close",
  typical: "it is typical of its backend",
};
const VERBS = { creates: "creates", finds: "looks up", precedes: "supplies" };

export const supplied = (kind, argument) => (argument ? `${VERBS[kind] ?? kind} ${argument}` : "runs first");

export async function searchPage(query, signal) {
  const body = h("section.card");
  const task = searchBox("Describe a task, as an agent would", query.q, update);
  const backend = backendPicker(query.backend, update);
  const who = await subjectPicker(signal, "Search as", { wanted: query.as, onChange: update });
  const expected = h("input.grow", {
    "aria-label": "Explain the rank of",
    placeholder: "A tool that you expected, to explain its rank",
    value: query.tool,
    onchange: update,
  });
  const more = h("input", { type: "checkbox", checked: Boolean(query.more), onchange: update });

  function update() {
    remember({
      q: task.value,
      backend: backend.value,
      as: who.value,
      tool: expected.value.trim(),
      more: more.checked && "1",
    });
    load();
  }

  const load = loader(body, signal, async (signal) => {
    if (!task.value.trim() || !who.value)
      return empty("Type a task to see the tools that this caller's agent would get.");
    const request = { query: task.value, backend: backend.value, asSubject: who.value, explain: true };
    const name = expected.value.trim();
    const [given, far, { personalBackends }] = await Promise.all([
      api("ExplainSearch", request, signal),
      (name || more.checked) && api("ExplainSearch", { ...request, limit: MAX_HITS }, signal),
      api("ListTools", { subject: who.value, backend: backend.value, pageSize: 1 }, signal),
    ]);
    const { tools } = more.checked ? far : given;
    const best = Math.max(...tools.map((hit) => hit.score)) || 1;
    return [
      given.degraded && h("p.callout.warn", `Search is not at its best: ${given.degraded}`),
      given.doubt && h("p.callout.warn", `The agent is also told: ${given.doubt}`),
      personalNotice(personalBackends),
      name && (await rankOf(name, who.value, given.tools, far.tools, signal)),
      tools.length
        ? h(
            "ol.hits",
            tools.map((hit) => hitRow(hit, best)),
          )
        : empty(`Nothing that ${who.value} may use matches.`),
    ];
  });
  load();
  return [
    heading("Search"),
    h("div.toolbar", task, backend, who.element),
    h("div.toolbar", expected, h("label", more, ` Show ${MAX_HITS} hits, not only what the agent gets`)),
    body,
  ];
}

/** Where one tool stands, and in what it falls behind the best hit. */
async function rankOf(name, subject, given, far, signal) {
  const note = (...content) => h("div.callout.stack", { role: "note" }, content);
  const place = far.findIndex((hit) => hit.name === name);
  if (place < 0) {
    const [{ visible, reason }] = (await api("Explain", { tool: name, subject }, signal)).verdicts;
    const advice = "Use the query's words in its description, or add a rewrite rule.";
    return note(
      h(
        "p",
        toolLink(name),
        visible
          ? ` is not among the first ${far.length} hits. ${advice}`
          : ` is hidden from ${subject}. ${reason}`,
      ),
    );
  }
  const gets = given.some((hit) => hit.name === name) ? "gets" : "does not get";
  const [own, best] = [far[place].explanation, far[0].explanation];
  const gaps =
    own &&
    best &&
    place > 0 &&
    Object.keys(best.features).map((key) => [key, (own.features[key] ?? 0) - best.features[key]]);
  return note(
    h("p", toolLink(name), ` is hit ${place + 1} of ${far.length}, and the agent ${gets} it.`),
    gaps && [
      h("p", `It shares ${own.terms.join(", ") || "no word"} with the query. Compared with ${far[0].name}:`),
      weights(gaps),
    ],
  );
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
    h(
      "div.score",
      h("span", score < 0.001 && score > 0 ? score.toExponential(0) : score.toFixed(3)),
      bar(0, score / best),
    ),
  );
}

function weights(features) {
  const strongest = features.toSorted(([, a], [, b]) => Math.abs(b) - Math.abs(a)).slice(0, FEATURES_SHOWN);
  const row = ([name, weight]) => {
    const share = Math.abs(weight / (strongest[0][1] || 1)) / 2;
    return [
      h("span", { title: name }, MEANINGS[name] ?? name.replaceAll("_", " ")),
      weight < 0 ? bar(0.5 - share, share, "against") : bar(0.5, share),
      h("span.figure", weight.toFixed(2)),
    ];
  };
  return h("div.features", strongest.map(row));
}

function reasons({ terms, features }) {
  return h(
    "details",
    h("summary.muted", terms.length ? `Why: shares ${terms.join(", ")}` : "Why"),
    weights(Object.entries(features)),
  );
}
