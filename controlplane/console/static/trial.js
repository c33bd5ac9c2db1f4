// The form that tries a call, and its result.

import { api } from "./api.js";
import { fill, h } from "./dom.js";
import { objectFields } from "./fields.js";
import { duration, isJson, number, pretty } from "./format.js";
import { live } from "./live.js";
import { subjectPicker } from "./subjects.js";
import { chip, code, failure, labelled } from "./widgets.js";

const WITH_KEY = "key";
// Those that can hold no script.
const IMAGE_TYPES = ["image/png", "image/jpeg", "image/gif", "image/webp"];

export async function trialForm(tool, signal) {
  const fields = objectFields(JSON.parse(tool.definition).inputSchema);
  const raw = h("textarea.mono", {
    "aria-label": "Arguments as JSON",
    rows: 10,
    spellcheck: "false",
    hidden: true,
  });
  const key = h("input", { type: "password", autocomplete: "off" });
  const keyField = Object.assign(labelled("API key or JWT", key), { hidden: true });
  const who = await subjectPicker(signal, "Call as", {
    extra: { [WITH_KEY]: "the holder of a key…" },
    onChange: () => (keyField.hidden = who.value !== WITH_KEY),
  });
  const outcome = h("div.stack.outcome", { "aria-live": "polite" });
  const button = h("button.primary", { disabled: live.readOnly }, "Call");

  const asJson = h("input", { type: "checkbox" });
  asJson.onchange = () => {
    try {
      if (asJson.checked) raw.value = pretty(fields.json() || "{}");
    } catch (error) {
      asJson.checked = false;
      fill(outcome, failure(error.message));
    }
    [fields.element.hidden, raw.hidden] = [asJson.checked, !asJson.checked];
  };

  async function send() {
    const caller = who.value === WITH_KEY ? { key: key.value } : { subject: who.value };
    return result(
      await api("TryCall", {
        tool: tool.name,
        arguments: asJson.checked ? raw.value : fields.json(),
        ...caller,
      }),
    );
  }

  async function onsubmit(event) {
    event.preventDefault();
    if (button.ariaBusy) return;
    button.ariaBusy = "true";
    fill(outcome, h("p.muted", "Calling…"));
    fill(outcome, await send().catch((error) => failure(error.message)));
    button.ariaBusy = null;
  }

  const consent = h(
    "label.callout.warn",
    h("input", { type: "checkbox", required: true }),
    " I know that this may destroy data.",
  );
  return h(
    "form.card",
    { onsubmit },
    h("header", h("h2", "Try a call"), who.element),
    keyField,
    fields.element,
    raw,
    tool.destructive && consent,
    h(
      "div.action",
      button,
      h("span.muted.grow", live.readOnly ? "Needs the admin token" : "It really runs on the backend."),
      h("label", asJson, " Edit as JSON"),
    ),
    outcome,
  );
}

function result({ outcome, subject, policy, ms, worker, result: json, error }) {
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
    error && failure(error),
    Array.isArray(content) && content.map(part),
    json && h("details", h("summary", "The whole result"), code(pretty(json))),
  ];
}

function part(block) {
  const { type, text, mimeType, data, uri } = { ...block?.resource, ...block };
  if (typeof text === "string") return code(/^\s*[[{]/.test(text) && isJson(text) ? pretty(text) : text);
  if (type === "image" && IMAGE_TYPES.includes(mimeType)) {
    return h("img.result", { src: `data:${mimeType};base64,${data}`, alt: "The image in the result" });
  }
  return h(
    "p.muted",
    [type, mimeType, uri, data && `${number(data.length)} characters of base64`].filter(Boolean).join(" · "),
  );
}
