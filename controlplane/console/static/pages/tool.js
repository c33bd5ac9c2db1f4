// One tool: its definition, who may use it, what must run before it, and a trial call.

import { TrialForm } from "../forms/trial.js";
import { answerTo } from "../lib/answers.js";
import { api, statusOf } from "../lib/api.js";
import { number, pretty } from "../lib/format.js";
import { remember, route } from "../lib/routes.js";
import { component, computed, h } from "../lib/view.js";
import { knownSubjects, SubjectPicker } from "../parts/pickers.js";
import { supplied } from "../parts/ranking.js";
import {
  backendLink,
  card,
  chip,
  code,
  empty,
  heading,
  hints,
  shown,
  table,
  toolLink,
} from "../parts/widgets.js";

/** @typedef {{tool: Api.ToolInfo, subjects: string[]}} CardProps */

// A tool that thousands may use lists the first of them. Any other can be asked about by name.
const MAX_VERDICTS = 200;

export const ToolPage = component((/** @type {Query} */ { name = "", as }) => {
  const subjects = knownSubjects();
  const answer = answerTo((signal) => toolNamed(name, as, signal));
  return () => [
    heading(h("span.mono", name), answer.value && origin(answer.value)),
    shown(answer, (tool) =>
      shown(subjects, (subjects) =>
        h(
          "div.halves",
          h("div.stack", definitionCard(tool), AccessCard({ tool, subjects }), ChainCard({ tool, subjects })),
          TrialForm({ tool, subjects }),
        ),
      ),
    ),
  ];
});

/** @type {(name: string, subject: string | undefined, signal: AbortSignal) => Promise<Api.ToolInfo>} */
async function toolNamed(name, subject, signal) {
  try {
    return await api("GetTool", { name, subject }, signal);
  } catch (error) {
    if (statusOf(error) !== 404) throw error;
    const [backend] = name.split("__");
    const { personalBackends } = await api("ListTools", { subject, pageSize: 1 }, signal);
    if (!personalBackends.includes(backend)) throw error;
    throw new Error(
      `${backend} lists its tools for each user's own account. To see one, choose its user under "Seen by" in the Catalog. That takes the user themselves or an owner.`,
    );
  }
}

/** @param {Api.ToolInfo} tool */
const origin = (tool) => [
  backendLink(tool.backend),
  tool.method && [" · ", h("span.mono", `${tool.method} ${tool.path}`)],
  " ",
  hints(tool),
];

/** @param {Api.ToolInfo} tool */
const definitionCard = ({ description, definition }) =>
  card(
    "Definition",
    h("p.prose", { dir: "auto" }, description || "It has no description."),
    h("details", h("summary", "As JSON"), code(pretty(definition))),
  );

const AccessCard = component((/** @type {CardProps} */ { tool, subjects }) => {
  const { query } = route;
  // A personal tool exists only for its user.
  const about = computed(() => query.about || (tool.personal ? query.as : ""));
  const answer = answerTo((signal) => api("Explain", { tool: tool.name, subject: about.value }, signal));
  const picker = () =>
    SubjectPicker({
      label: "Ask about",
      value: about.value,
      subjects,
      extra: tool.personal ? [] : [["", "all who see it"]],
      onChange: (about) => remember({ about }),
    });
  return () =>
    h(
      "section.card",
      h("header", h("h2", "Who may use it"), picker()),
      shown(answer, ({ verdicts, unavailable }) => [
        unavailable && empty(`Problem with the backend: ${unavailable}.`),
        verdicts.length
          ? table(["Subject", "Call", "Policy"], verdicts.slice(0, MAX_VERDICTS), verdictRow)
          : empty("No policy lets anyone use it."),
        verdicts.length > MAX_VERDICTS && empty(`The first ${MAX_VERDICTS} of ${number(verdicts.length)}.`),
      ]),
    );
});

/** @param {Api.Verdict} verdict */
const verdictRow = (verdict) => [
  h("span.mono", verdict.subject),
  verdictChip(verdict),
  [verdict.policy, h("div.muted", verdict.reason)],
];

/** @param {Api.Verdict} verdict */
function verdictChip({ visible, allowed, dependsOnArguments }) {
  if (!visible) return chip("hidden");
  if (dependsOnArguments) return chip("by arguments", "warn");
  return allowed ? chip("allowed", "ok") : chip("refused", "bad");
}

const ChainCard = component((/** @type {CardProps} */ { tool, subjects }) => {
  const { query } = route;
  const subject = computed(() => query.chain || query.as || subjects[0]);
  const answer = answerTo((signal) =>
    api("ExplainChain", { tool: tool.name, asSubject: subject.value }, signal).catch((error) => {
      if (statusOf(error) !== 404) throw error;
      return null;
    }),
  );
  const onChange = (/** @type {string} */ chain) => remember({ chain });
  return () =>
    h(
      "section.card",
      h(
        "header",
        h("h2", "Prerequisites"),
        SubjectPicker({ label: "Chain for", value: subject.value, subjects, onChange }),
      ),
      shown(answer, (chain) => {
        if (!chain) return empty(`${subject.value} does not see this tool.`);
        return (
          tree(
            tool.name,
            Map.groupBy(chain.edges, (edge) => edge.tool),
          ) ?? empty("Nothing has to run before it.")
        );
      }),
    );
});

/**
 * Takes each tool's edges out of `edgesOf` as it draws them, so that they show once.
 * @type {(name: string, edgesOf: Map<string, Api.ChainEdge[]>) => View}
 */
function tree(name, edgesOf) {
  const edges = edgesOf.get(name);
  edgesOf.delete(name);
  /** @param {Api.ChainEdge} edge */
  const branch = ({ requires, kind, argument, evidence, optional, alternative }) =>
    h(
      "li",
      h(
        "p",
        alternative && "or ",
        toolLink(requires),
        ` ${supplied(kind, argument)} `,
        optional && !alternative && chip("optional"),
      ),
      h("p.muted", evidence),
      !optional && !alternative && tree(requires, edgesOf),
    );
  return edges && h("ul.tree", edges.map(branch));
}
