// Form fields for a tool's input schema. Each gives its value as JSON text, so numbers go out exactly as typed.

import { base64Of, isJson } from "../lib/format.js";
import { bound, h, ref, shallowReactive } from "../lib/view.js";

/**
 * @typedef {object} Field
 * @property {() => View} draw
 * @property {() => string} json It is "" while the field is empty, and throws if it is wrong.
 */

// A trial call may have 1 MiB, and base64 is a third larger than its bytes.
const MAX_FILE_BYTES = 750_000;
// A deeper object is typed as JSON.
const MAX_DEPTH = 2;
const NUMBER = "-?(0|[1-9][0-9]*)(\\.[0-9]+)?([eE][+\\-]?[0-9]+)?";

/** @type {(schema: Json, depth?: number) => Field} */
export function objectFields(schema, depth = 1) {
  const required = Array.isArray(schema?.required) ? schema.required : [];
  const fields = Object.entries(schema?.properties ?? {})
    .sort(([a], [b]) => required.includes(b) - required.includes(a))
    .map(([name, inner]) => ({ name, ...field(name, inner ?? {}, required.includes(name), depth) }));
  return {
    draw: () =>
      h(
        "div.fields",
        fields.map((each) => each.draw()),
      ),
    json() {
      const given = fields
        .map(({ name, json }) => [JSON.stringify(name), json()])
        .filter(([, value]) => value);
      return given.length ? `{${given.map((pair) => pair.join(":")).join()}}` : "";
    },
  };
}

/** @type {(schema: Json) => string} */
function typeOf(schema) {
  const ways = [schema.anyOf, schema.oneOf].find(Array.isArray) ?? [schema];
  const types = ways.flatMap((way) => way?.type).filter((type) => type !== "null");
  if (schema.contentEncoding === "base64") return "file";
  if (types.length > 1 && types.includes("string")) return "text or JSON";
  return types.length === 1 && typeof types[0] === "string" ? types[0] : "JSON";
}

/** @type {(name: string, schema: Json, isRequired: boolean, depth: number) => Field} */
function field(name, schema, isRequired, depth) {
  const type = typeOf(schema);
  const title = () => [h("span.mono", name), " ", h("span.muted", isRequired ? `${type}, required` : type)];
  const help = () =>
    typeof schema.description === "string" && h("span.muted.clamp", { dir: "auto" }, schema.description);
  if (type === "object" && depth < MAX_DEPTH && Object.keys(schema.properties ?? {}).length) {
    const inner = objectFields(schema, depth + 1);
    return {
      draw: () => h("fieldset", h("legend", title()), help(), inner.draw()),
      json: () => inner.json() || (isRequired ? "{}" : ""),
    };
  }
  const { draw, json } = type === "file" ? filePicker(name) : typedField(name, schema, type);
  return { draw: () => h("label.labelled", h("span", title()), draw(), help()), json };
}

/** @type {(name: string) => Field} */
function filePicker(name) {
  const chosen = shallowReactive({ name: "", json: "", fault: "" });
  async function onChange(/** @type {ControlEvent} */ event) {
    const file = event.target.files?.[0];
    Object.assign(chosen, { name: file?.name ?? "", json: "", fault: "" });
    if (!file) return;
    chosen.fault = `${name} may have ${MAX_FILE_BYTES / 1000} KB in a trial. Send a larger file with \`toolway call\`.`;
    if (file.size > MAX_FILE_BYTES) return;
    chosen.fault = `${name} is not read yet.`;
    Object.assign(chosen, { json: JSON.stringify(await base64Of(file)), fault: "" });
  }
  return {
    // After Back, the browser's picker is empty although the field still holds the file.
    draw: () => [
      h("input", { type: "file", onChange }),
      chosen.json && h("span.muted", `It holds ${chosen.name}.`),
    ],
    json() {
      if (chosen.fault) throw new Error(chosen.fault);
      return chosen.json;
    },
  };
}

/** @type {(name: string, schema: Json, type: string) => Field} */
function typedField(name, schema, type) {
  const typed = ref("");
  const shown = (/** @type {Json} */ value) => (typeof value === "string" ? value : JSON.stringify(value));
  const placeholder = shown(schema.default ?? schema.examples?.[0]);
  /** @type {Json[] | false} */
  const choices = Array.isArray(schema.enum) ? schema.enum : type === "boolean" && [true, false];
  if (choices) {
    const option = (/** @type {Json} */ each) => h("option", { value: JSON.stringify(each) }, shown(each));
    return {
      draw: () => h("select", bound(typed), h("option"), choices.map(option)),
      json: () => typed.value,
    };
  }
  if (type === "string" || type === "text or JSON") {
    const isText = () => typed.value && (type === "string" || !isJson(typed.value));
    return {
      draw: () => h("textarea.line", { placeholder, rows: 1, spellcheck: "false", ...bound(typed) }),
      json: () => (isText() ? JSON.stringify(typed.value) : typed.value),
    };
  }
  const isNumber = type === "integer" || type === "number";
  const [selector, attributes] = isNumber
    ? ["input", { placeholder, inputmode: "decimal", pattern: `\\s*${NUMBER}\\s*`, title: "A number" }]
    : ["textarea.mono", { placeholder: placeholder ?? { array: "[]", object: "{}" }[type], rows: 2 }];
  return {
    draw: () => h(selector, { ...attributes, spellcheck: "false", ...bound(typed) }),
    json() {
      const text = typed.value.trim();
      if (text && !isJson(text)) throw new Error(`${name} is not ${isNumber ? "a number" : "valid JSON"}.`);
      return text;
    },
  };
}
