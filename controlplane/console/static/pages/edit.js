// The editor of one resource. Every change is shown as a dry run first.

import { furtherEffects } from "../forms/effects.js";
import { describe, isOwnersKind, nounOf, STARTER_SOURCE, titleOf } from "../forms/kinds.js";
import { messageForm } from "../forms/settings.js";
import { fileText } from "../forms/yaml.js";
import { answerTo } from "../lib/answers.js";
import { api, asInFile } from "../lib/api.js";
import { base64Of } from "../lib/format.js";
import { isOwner, mayEdit, mayPlan, poll } from "../lib/live.js";
import { go, href } from "../lib/routes.js";
import { component, h } from "../lib/view.js";
import { Action } from "../parts/actions.js";
import { openDialog } from "../parts/dialog.js";
import { planReport } from "../parts/plan.js";
import { card, code, heading, labelled, shown, warning, withCode } from "../parts/widgets.js";

/** @typedef {Awaited<ReturnType<typeof describe>> & {kind: string, stored: Json}} Edited */

const IN_THE_FILE = "The change to make in the file";
const WAYS_TO_MOUNT =
  "For a REST service, give `openapi`. For an MCP server, give its address in `urls`, or add the setting `command`.";
// What the control plane shows in place of a value that may be a token.
const HIDDEN = "[hidden]";

export const EditPage = component((/** @type {Query} */ { kind = "", name }) => {
  const answer = answerTo(async (signal) => {
    const about = await describe(kind, signal);
    return { ...about, kind, stored: name ? await asInFile(`Get${about.message}`, { name }, signal) : {} };
  });
  return () => [
    heading(name ?? `New ${nounOf(kind)}`, h("a", { href: href("config", { kind }) }, titleOf(kind))),
    shown(answer, (edited) => Editor(edited)),
  ];
});

const Editor = component((/** @type {Edited} */ { kind, stored, definitions, message, field, usualKeys }) => {
  const { name, etag } = stored;
  const source = stored.metadata?.source === STARTER_SOURCE ? "" : stored.metadata?.source;
  const form = messageForm(definitions, message, stored, name ? [] : usualKeys);
  /** @type {File | undefined} */
  let upload;
  const mayWrite = (/** @type {string} */ name) => (isOwnersKind(kind) ? isOwner() : mayEdit(name));
  const isPartlyHidden = !mayEdit(name ?? "") && JSON.stringify(stored).includes(HIDDEN);

  /** @type {(method: string, request: object, notice: string) => Promise<void>} */
  async function write(method, request, notice) {
    await asInFile(method, request);
    await poll();
    go(href("config", { kind }), notice);
  }

  async function preview(/** @type {AbortSignal} */ signal) {
    const resource = form.read();
    if (upload)
      Object.assign(resource, { openapi: upload.name, files: { [upload.name]: await base64Of(upload) } });
    const plan = await api("Apply", {
      resources: { [kind]: [resource] },
      validateOnly: true,
      takeOver: true,
    });
    if (!name && !plan.created.length) throw new Error(`${kind}/${resource.name} exists already.`);
    plan.changes = plan.changes.flatMap(withoutTakeOver);
    const further = await furtherEffects(kind, stored, resource);
    signal.throwIfAborted();
    const report = () => planReport(plan, further());
    if (!plan.changes.length) return openDialog("No change", report);
    if (source) {
      const advice = `Put this in ${source}, and keep its secrets and variables as they are there.`;
      return openDialog(IN_THE_FILE, () => [report(), h("p", advice), code(fileText(kind, resource))]);
    }
    const method = `${name ? "Update" : "Create"}${message}`;
    const run = () => write(method, { [field]: { ...resource, etag } }, `Saved ${resource.name}.`);
    openDialog("Save this change?", report, { label: "Save", run, isAllowed: mayWrite(resource.name) });
  }

  async function remove(/** @type {AbortSignal} */ signal) {
    const plan = await api("PlanDelete", { kind, name });
    const further = await furtherEffects(kind, stored, {});
    signal.throwIfAborted();
    const report = () => planReport(plan, further());
    if (source) return openDialog(IN_THE_FILE, () => [report(), h("p", `Remove ${name} from ${source}.`)]);
    const run = () => write(`Delete${message}`, { name, etag }, `Deleted ${name}.`);
    openDialog(`Delete ${name}?`, report, {
      label: "Delete",
      kind: "danger",
      run,
      isAllowed: mayWrite(name),
    });
  }

  function onChange(/** @type {ControlEvent} */ event) {
    upload = event.target.files?.[0];
  }

  return () => {
    const state = { isAllowed: mayPlan(), onlyReads: true };
    const picker = h("input", { type: "file", accept: ".json,.yaml,.yml", onChange });
    return [
      source &&
        mayPlan() &&
        warning(`${source} owns this. The console checks your change, and gives the YAML to put there.`),
      isPartlyHidden &&
        mayPlan() &&
        warning(
          `Only its editors see what ${HIDDEN} stands for. A preview takes that word as the new value.`,
        ),
      !mayPlan() && warning("Your role lets you read this, but not change it."),
      card(
        null,
        kind === "backends" && !name && h("p", withCode(WAYS_TO_MOUNT)),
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
 * The dry run takes the resource from its source, which the change itself does not.
 * @param {Api.ResourceChange} change
 */
function withoutTakeOver(change) {
  const fields = change.fields.filter((field) => field !== "metadata.source");
  return change.verb === "updated" && !fields.length ? [] : [{ ...change, fields }];
}
