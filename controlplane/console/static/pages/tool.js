// One tool: its definition, who may use it, what must run before it, and a trial call.

import { api } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { pretty } from "../lib/format.js";
import { remember } from "../lib/routes.js";
import { subjectPicker } from "../lib/subjects.js";
import {
  backendLink,
  card,
  chip,
  code,
  empty,
  heading,
  hints,
  loader,
  table,
  toolLink,
} from "../lib/widgets.js";
import { supplied } from "./search.js";
import { trialForm } from "./trial.js";

// A tool that thousands may use lists the first of them. Any other can be asked about by name.
const MAX_VERDICTS = 200;

export async function toolPage({ name, as, about }, signal) {
  const tool = await api("GetTool", { name }, signal).catch(async (error) => {
    if (error.status !== 404) throw error;
    const [backend] = name.split("__");
    const { personalBackends } = await api("ListTools", { pageSize: 1 }, signal);
    if (!personalBackends.includes(backend)) throw error;
    throw new Error(
      `${backend} lists its tools for each user's own account, so the console cannot show ${name}.`,
    );
  });
  const origin = [
    backendLink(tool.backend),
    tool.method && [" · ", h("span.mono", `${tool.method} ${tool.path}`)],
    " ",
    hints(tool),
  ];
  const [trial, access, chain] = await Promise.all([
    trialForm(tool, as, signal),
    accessCard(tool, about, signal),
    chainCard(tool, as, signal),
  ]);
  const definition = card(
    "Definition",
    h("p.prose", { dir: "auto" }, tool.description || "It has no description."),
    h("details", h("summary", "As JSON"), code(pretty(tool.definition))),
  );
  return [
    heading(h("span.mono", tool.name), origin),
    h("div.halves", h("div.stack", definition, access, chain), trial),
  ];
}

function verdictRow({ subject, visible, allowed, policy, reason, dependsOnArguments }) {
  const [text, tone] = dependsOnArguments
    ? ["by arguments", "warn"]
    : allowed
      ? ["allowed", "ok"]
      : ["refused", "bad"];
  return [
    h("span.mono", subject),
    visible ? chip(text, tone) : chip("hidden"),
    [policy, h("div.muted", reason)],
  ];
}

async function accessCard(tool, about, signal) {
  const body = h("div.stack");
  const load = loader(body, signal, async (signal) => {
    const { verdicts, unavailable } = await api("Explain", { tool: tool.name, subject: who.value }, signal);
    if (!verdicts.length) return empty("No policy lets anyone use it.");
    return [
      unavailable && empty(`Problem with the backend: ${unavailable}.`),
      table(["Subject", "Call", "Policy"], verdicts.slice(0, MAX_VERDICTS).map(verdictRow)),
      verdicts.length > MAX_VERDICTS && empty(`The first ${MAX_VERDICTS} of ${verdicts.length}.`),
    ];
  });
  const who = await subjectPicker(signal, "Ask about", {
    wanted: about ?? "",
    extra: { "": "all who see it" },
    onChange() {
      remember({ about: who.value });
      load();
    },
  });
  load();
  return h("section.card", h("header", h("h2", "Who may use it"), who.element), body);
}

async function chainCard(tool, wanted, signal) {
  const body = h("div.stack");
  const load = loader(body, signal, async (signal) => {
    const { edges } = await api("ExplainChain", { tool: tool.name, asSubject: who.value }, signal).catch(
      (error) => {
        if (error.status !== 404) throw error;
        return {};
      },
    );
    if (!edges) return empty(`${who.value} does not see this tool.`);
    return edges.length
      ? tree(
          tool.name,
          Map.groupBy(edges, (edge) => edge.tool),
        )
      : empty("Nothing has to run before it.");
  });
  const who = await subjectPicker(signal, "Chain for", { wanted, onChange: load });
  load();
  return h("section.card", h("header", h("h2", "Prerequisites"), who.element), body);
}

/** Takes each tool's edges out of `edgesOf` as it draws them, so that they show once. */
function tree(name, edgesOf) {
  const edges = edgesOf.get(name);
  edgesOf.delete(name);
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
