// The form that tries a call, and its result.

import { dialog, explained } from "../lib/actions.js";
import { api, session } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { objectFields } from "../lib/fields.js";
import { duration, isJson, number, pretty } from "../lib/format.js";
import { live, mayEdit } from "../lib/live.js";
import { remember } from "../lib/routes.js";
import { subjectPicker } from "../lib/subjects.js";
import { chip, code, failure, labelled } from "../lib/widgets.js";

const WITH_KEY = "key";
// The same call again within this time is a double click.
const REPEAT_MS = 1500;
// Those that can hold no script.
const IMAGE_TYPES = ["image/png", "image/jpeg", "image/gif", "image/webp"];

/** The fields outlive the page, so that Back finds what was typed. */
function draftOf(tool) {
  if (!session.drafts.has(tool.definition)) {
    session.drafts.set(tool.definition, {
      fields: objectFields(JSON.parse(tool.definition).inputSchema),
      raw: h("textarea.mono", {
        "aria-label": "Arguments as JSON",
        rows: 10,
        spellcheck: "false",
        hidden: true,
      }),
    });
  }
  return session.drafts.get(tool.definition);
}

export async function trialForm(tool, wanted, signal) {
  const { fields, raw } = draftOf(tool);
  const key = h("input", { type: "password", autocomplete: "off" });
  const keyField = Object.assign(labelled("API key or JWT", key), { hidden: true });
  const who = await subjectPicker(signal, "Call as", {
    wanted,
    extra: { [WITH_KEY]: "the holder of a key…" },
    onChange() {
      keyField.hidden = who.value !== WITH_KEY;
      if (keyField.hidden) remember({ as: who.value });
    },
  });
  const outcome = h("div.stack.outcome", { "aria-live": "polite" });
  const allowed = mayEdit(tool.backend);
  const button = h("button.primary", { disabled: !allowed }, "Call");
  const consent = h("input", { type: "checkbox", required: true });
  const asJson = h("input", { type: "checkbox", checked: !raw.hidden });
  const fromFields = () => pretty(fields.json() || "{}");

  function showJson(isShown) {
    [asJson.checked, fields.element.hidden, raw.hidden] = [isShown, isShown, !isShown];
  }

  asJson.onchange = () => {
    try {
      if (asJson.checked) raw.value = fromFields();
      const isEdited = raw.value !== fromFields();
      showJson(asJson.checked || isEdited);
      const confirm = { label: "Discard the edits", run: async () => showJson(false) };
      if (isEdited)
        dialog("Go back to the form?", h("p", "It does not hold your edits to the JSON."), confirm);
    } catch (error) {
      showJson(false);
      fill(outcome, failure(error.message));
    }
  };

  let last = { request: "", time: 0 };
  async function send() {
    const caller = who.value === WITH_KEY ? { key: key.value } : { subject: who.value };
    const request = { tool: tool.name, arguments: asJson.checked ? raw.value : fields.json(), ...caller };
    const now = { request: JSON.stringify(request), time: performance.now() };
    if (now.request === last.request && now.time - last.time < REPEAT_MS) return;
    [last, consent.checked] = [now, false];
    fill(outcome, h("p.muted", "Calling…"));
    fill(outcome, result(await api("TryCall", request)));
  }

  async function onsubmit(event) {
    event.preventDefault();
    if (button.ariaBusy || !allowed) return;
    button.ariaBusy = "true";
    await send().catch((error) => fill(outcome, failure(explained(error))));
    button.ariaBusy = null;
  }

  function onkeydown(event) {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) event.currentTarget.requestSubmit();
  }

  return h(
    "form.card",
    { onsubmit, onkeydown },
    h("header", h("h2", "Try a call"), who.element),
    keyField,
    fields.element,
    raw,
    tool.destructive && h("label.callout.warn", consent, " I know that this may destroy data."),
    h(
      "div.action",
      button,
      h(
        "span.muted.grow",
        allowed ? "It really runs on the backend." : "It takes an editor of this backend.",
      ),
      h("label", asJson, " Edit as JSON"),
    ),
    outcome,
  );
}

function result({ outcome, subject, policy, ms, worker, result: json, error, resultStart }) {
  const where = live.members.find((member) => member.id === worker)?.title ?? worker;
  const facts = [subject && `as ${subject}`, policy && `policy ${policy}`, `on ${where}`, ms && duration(ms)];
  const content = json && JSON.parse(json).content;
  return [
    h(
      "p",
      chip(outcome, outcome === "ok" ? "ok" : "bad"),
      " ",
      h("span.muted", facts.filter(Boolean).join(" · ")),
    ),
    error && h(`p.callout.${resultStart ? "warn" : "bad"}`, { role: "alert" }, error),
    resultStart && code(`${pretty(resultStart)}…`),
    Array.isArray(content) && content.map(part),
    json && h("details", h("summary", "The whole result"), code(pretty(json))),
  ];
}

function part(block) {
  const { type, text, mimeType, blob, data = blob, uri } = { ...block?.resource, ...block };
  if (typeof text === "string") return code(/^\s*[[{]/.test(text) && isJson(text) ? pretty(text) : text);
  if (type === "image" && IMAGE_TYPES.includes(mimeType)) {
    return h("img.result", { src: `data:${mimeType};base64,${data}`, alt: "The image in the result" });
  }
  // The link has a type that no browser displays, whatever the backend says of its content.
  const download = { href: `data:application/octet-stream;base64,${data}`, download: "result" };
  return h(
    "p.muted",
    [type, mimeType, uri].filter(Boolean).join(" · "),
    typeof data === "string" && [
      " ",
      h("a", download, `Download ${number(Math.ceil(data.length * 0.00075))} KB`),
    ],
  );
}
