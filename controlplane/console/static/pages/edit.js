// The editor of one resource. Every change is shown as a dry run first.

import { TypedSecret } from "../forms/controls.js";
import { describe, wordsFor } from "../forms/kinds.js";
import { messageForm } from "../forms/settings.js";
import { fileText } from "../forms/yaml.js";
import { answerTo } from "../lib/answers.js";
import { api, asInFile } from "../lib/api.js";
import { base64Of, capitalized, count } from "../lib/format.js";
import { mayEdit, mayPlan, poll } from "../lib/live.js";
import { go, href } from "../lib/routes.js";
import { component, h } from "../lib/view.js";
import { Action } from "../parts/actions.js";
import { openDialog } from "../parts/dialog.js";
import { planReport } from "../parts/plan.js";
import { card, chip, code, heading, labelled, shown, warning } from "../parts/widgets.js";

/** @typedef {Awaited<ReturnType<typeof describe>> & {kind: string, stored: Json}} Edited */

const IN_THE_FILE = "The change to make in the file";

export const EditPage = component((/** @type {Query} */ { kind = "", name }) => {
  const answer = answerTo(async (signal) => {
    const about = await describe(kind, signal);
    return { ...about, kind, stored: name ? await asInFile(`Get${about.message}`, { name }, signal) : {} };
  });
  const words = wordsFor(kind);
  return () => [
    heading(name ?? `New in ${words}`, h("a", { href: href("config", { kind }) }, capitalized(words))),
    shown(answer, (edited) => Editor(edited)),
  ];
});

const Editor = component((/** @type {Edited} */ { kind, stored, definitions, message, field, usualKeys }) => {
  const { name, etag } = stored;
  const source = stored.metadata?.source;
  const form = messageForm(definitions, message, stored, name ? [] : usualKeys);
  /** @type {File | undefined} */
  let upload;

  /** @type {(method: string, request: object, notice: string) => Promise<void>} */
  async function write(method, request, notice) {
    await asInFile(method, request);
    await poll();
    go(href("config", { kind }), notice);
  }

  async function preview() {
    const resource = form.read();
    if (upload)
      Object.assign(resource, { openapi: upload.name, files: { [upload.name]: await base64Of(upload) } });
    const plan = await api("Apply", {
      resources: { [kind]: [resource] },
      validateOnly: true,
      takeOver: true,
    });
    if (!name && !plan.created.length) throw new Error(`${kind}/${resource.name} exists already.`);
    const report = () => planReport(plan, kind === "identities" && keyChanges(stored, resource));
    if (!plan.changes.length) return openDialog("No change", report);
    if (source) {
      const advice = `Put this in ${source}, and keep its secrets and variables as they are there.`;
      return openDialog(IN_THE_FILE, () => [report(), h("p", advice), code(fileText(kind, resource))]);
    }
    const method = `${name ? "Update" : "Create"}${message}`;
    const run = () => write(method, { [field]: { ...resource, etag } }, `Saved ${resource.name}.`);
    openDialog("Save this change?", report, { label: "Save", run, isAllowed: mayEdit(resource.name) });
  }

  async function remove() {
    const plan = await api("PlanDelete", { kind, name });
    const report = () => planReport(plan, kind === "identities" && keyChanges(stored, { name }));
    if (source) return openDialog(IN_THE_FILE, () => [report(), h("p", `Remove ${name} from ${source}.`)]);
    const run = () => write(`Delete${message}`, { name, etag }, `Deleted ${name}.`);
    openDialog(`Delete ${name}?`, report, { label: "Delete", kind: "danger", run, isAllowed: mayEdit(name) });
  }

  function onChange(/** @type {ControlEvent} */ event) {
    upload = event.target.files?.[0];
  }

  return () => {
    const state = { isAllowed: mayPlan(), onlyReads: true };
    const picker = h("input", { type: "file", accept: ".json,.yaml,.yml", onChange });
    return [
      source &&
        warning(`${source} owns this. The console checks your change, and gives the YAML to put there.`),
      !mayPlan() && warning("Your role lets you read this, but not change it."),
      card(
        null,
        h(
          "fieldset.editor",
          { disabled: !mayPlan() },
          form.draw(),
          kind === "backends" &&
            !source &&
            labelled("Upload an OpenAPI document, in place of a URL in openapi", picker),
        ),
        h(
          "div.action",
          Action({ label: "Preview the change", run: preview, kind: "primary", ...state }),
          name && Action({ label: "Delete…", run: remove, ...state }),
        ),
      ),
    ];
  };
});

/**
 * A dry run compares tools, which are the same for every key of an identity.
 * @type {(before: Json, after: Json) => View}
 */
function keyChanges(before, after) {
  /** @type {(identity: Json) => Json[]} */
  const keysOf = ({ api_key, api_keys = [] }) =>
    [api_key, ...api_keys.map((/** @type {Json} */ each) => each.key)].filter(Boolean);
  const made = keysOf(after).filter((key) => key instanceof TypedSecret).length;
  const revoked = keysOf(before).length - (keysOf(after).length - made);
  return (
    made + revoked > 0 &&
    h(
      "p",
      h("strong", `identity:${after.name} `),
      made > 0 && chip(`gains ${count(made, "key")}`, "warn"),
      revoked > 0 && [
        chip(`loses ${count(revoked, "key")}`, "bad"),
        " Clients with a lost key are refused at once.",
      ],
    )
  );
}
