// What `search_tools` gives a caller, and why a tool ranks where it does.

import { answerTo } from "../lib/answers.js";
import { api, messageOf, statusOf } from "../lib/api.js";
import { remember } from "../lib/routes.js";
import { component, computed, h } from "../lib/view.js";
import { backendPicker, knownSubjects, ownBackend, SearchBox, SubjectPicker } from "../parts/pickers.js";
import { hitList, weights } from "../parts/ranking.js";
import { personalNotice } from "../parts/tool-list.js";
import { card, empty, heading, labelled, shown, toolLink, warning } from "../parts/widgets.js";

// The most that the retrieval service gives.
const MAX_HITS = 200;

export const SearchPage = component((/** @type {Query} */ query) => {
  const subjects = knownSubjects();
  const subject = computed(() => query.as || subjects.value?.[0]);
  const backend = computed(() => query.backend || ownBackend.value);
  const answer = answerTo((signal) =>
    search({ ...query, as: subject.value, backend: backend.value }, signal),
  );
  const startsOpen = Boolean(query.steps || query.scratch || query.more);

  /** @type {(key: string) => (value: string) => void} */
  const set = (key) => (value) => remember({ as: subject.value, [key]: value });
  /** @param {string} key */
  const typed = (key) => ({
    defaultValue: query[key] ?? "",
    onChange: (/** @type {ControlEvent} */ event) => set(key)(event.target.value.trim()),
  });
  /** @type {(key: string, text: string) => View} */
  function flag(key, text) {
    const onChange = (/** @type {ControlEvent} */ event) => set(key)(event.target.checked ? "1" : "");
    return h("label", h("input", { type: "checkbox", checked: Boolean(query[key]), onChange }), ` ${text}`);
  }

  return () => [
    heading("Search", "The tools that a caller's agent gets from search_tools."),
    h(
      "div.toolbar",
      SearchBox({ label: "Describe a task, as an agent would", value: query.q, onChange: set("q") }),
      backendPicker(backend.value, set("backend"), !ownBackend.value),
      SubjectPicker({
        label: "Search as",
        value: subject.value,
        subjects: subjects.value,
        onChange: set("as"),
      }),
    ),
    h(
      "label.toolbar",
      h("span.muted", "Explain the rank of"),
      h("input.grow", { placeholder: "a tool that you expected", ...typed("tool") }),
    ),
    h(
      "details",
      { open: startsOpen },
      h("summary.muted", "More options"),
      h(
        "div.fields",
        labelled("Further steps of the task, one a line", h("textarea.line", { rows: 1, ...typed("steps") })),
        flag("scratch", "The task's inputs do not exist yet (from_scratch)"),
        flag("more", `Show ${MAX_HITS} hits, not only what the agent gets`),
      ),
    ),
    card(
      null,
      shown(answer, (found) => (found ? outcome(found) : empty("Type a task to see its tools."))),
    ),
  ];
});

/**
 * @param {Query} inputs
 * @param {AbortSignal} signal
 */
async function search({ q = "", steps = "", as: subject, backend, scratch, more, tool }, signal) {
  if (!q.trim() || !subject) return null;
  const queries = steps.split("\n").filter((step) => step.trim());
  const request = {
    query: q,
    queries,
    backend,
    asSubject: subject,
    fromScratch: Boolean(scratch),
    explain: true,
  };
  const [given, far, { personalBackends }] = await Promise.all([
    api("ExplainSearch", request, signal),
    tool || more ? api("ExplainSearch", { ...request, limit: MAX_HITS }, signal) : null,
    api("ListTools", { subject, backend, pageSize: 1 }, signal),
  ]);
  const all = far?.tools ?? [];
  const absence =
    tool && !all.some((hit) => hit.name === tool) ? await whyAbsent(tool, subject, all, signal) : "";
  return { subject, given, all, personalBackends, tool, absence, hits: more ? all : given.tools };
}

/** @type {(tool: string, subject: string, all: Api.Hit[], signal: AbortSignal) => Promise<string>} */
async function whyAbsent(tool, subject, all, signal) {
  try {
    const [{ visible, reason }] = (await api("Explain", { tool, subject }, signal)).verdicts;
    if (!visible) return `${tool} is hidden from ${subject}. ${reason}`;
    const place =
      all.length < MAX_HITS ? "is not found by this query" : `is not among the first ${MAX_HITS} hits`;
    return `${tool} ${place}. Use the query's words in its description, or add a rewrite rule.`;
  } catch (error) {
    if (statusOf(error) === 400 || statusOf(error) === 404) return messageOf(error);
    throw error;
  }
}

/** @param {NonNullable<Awaited<ReturnType<typeof search>>>} found */
const outcome = ({ subject, given, all, personalBackends, tool, absence, hits }) => [
  given.degraded && warning(`Search is not at its best: ${given.degraded}`),
  given.doubt && warning(`The agent is also told: ${given.doubt}`),
  personalNotice(personalBackends),
  tool &&
    h("div.callout.stack", { role: "note" }, absence ? h("p", absence) : rankOf(tool, given.tools, all)),
  hits.length ? hitList(hits) : empty(`Nothing that ${subject} may use matches.`),
];

/**
 * Where one tool stands, and in what it falls behind the best hit.
 * @type {(name: string, given: Api.Hit[], all: Api.Hit[]) => View}
 */
function rankOf(name, given, all) {
  const place = all.findIndex((hit) => hit.name === name);
  const gets = given.some((hit) => hit.name === name) ? "gets" : "does not get";
  const [own, best] = [all[place].explanation, all[0].explanation];
  return [
    h("p", toolLink(name), ` is hit ${place + 1} of ${all.length}, and the agent ${gets} it.`),
    own &&
      best &&
      place > 0 && [
        h(
          "p",
          `It shares ${own.terms.join(", ") || "no word"} with the query. Compared with ${all[0].name}:`,
        ),
        weights(
          Object.entries(best.features).map(([key, weight]) => [key, (own.features[key] ?? 0) - weight]),
        ),
      ],
  ];
}
