// Form fields for a JSON Schema. Each gives its value as JSON text, so numbers go out exactly as typed.

import { h } from "./dom.js";
import { base64Of, isJson } from "./format.js";

// A trial call may have 1 MiB, and base64 is a third larger than its bytes.
const MAX_FILE_BYTES = 750_000;
// A deeper object is typed as JSON.
const MAX_DEPTH = 2;
const NUMBER = "-?(0|[1-9][0-9]*)(\\.[0-9]+)?([eE][+\\-]?[0-9]+)?";

/** Gives `{element, json}`. `json()` is "" while every field is empty, and throws for one that is wrong. */
export function objectFields(schema, depth = 1) {
  const required = Array.isArray(schema?.required) ? schema.required : [];
  const fields = Object.entries(schema?.properties ?? {})
    .sort(([a], [b]) => required.includes(b) - required.includes(a))
    .map(([name, inner]) => ({ name, ...field(name, inner ?? {}, required.includes(name), depth) }));
  return {
    element: h(
      "div.fields",
      fields.map((each) => each.element),
    ),
    json() {
      const given = fields
        .map(({ name, json }) => [JSON.stringify(name), json()])
        .filter(([, value]) => value);
      return given.length ? `{${given.map((pair) => pair.join(":")).join()}}` : "";
    },
  };
}

function typeOf(schema) {
  const ways = [schema.anyOf, schema.oneOf].find(Array.isArray) ?? [schema];
  const types = ways.flatMap((way) => way?.type).filter((type) => type !== "null");
  if (schema.contentEncoding === "base64") return "file";
  if (types.length > 1 && types.includes("string")) return "text or JSON";
  return types.length === 1 && typeof types[0] === "string" ? types[0] : "JSON";
}

function field(name, schema, required, depth) {
  const type = typeOf(schema);
  const title = [h("span.mono", name), " ", h("span.muted", required ? `${type}, required` : type)];
  const help =
    typeof schema.description === "string" && h("span.muted.clamp", { dir: "auto" }, schema.description);
  if (type === "object" && depth < MAX_DEPTH && Object.keys(schema.properties ?? {}).length) {
    const inner = objectFields(schema, depth + 1);
    return {
      element: h("fieldset", h("legend", title), help, inner.element),
      json: () => inner.json() || (required ? "{}" : ""),
    };
  }
  const [control, json] = controlFor(name, schema, type);
  return { element: h("label.labelled", h("span", title), control, help), json };
}

function filePicker(name) {
  const input = h("input", { type: "file" });
  let [json, fault] = ["", ""];
  input.onchange = async () => {
    const [file] = input.files;
    fault = `${name} may have ${MAX_FILE_BYTES / 1000} KB in a trial. Send a larger file with \`toolway call\`.`;
    if (file?.size > MAX_FILE_BYTES) return;
    fault = `${name} is not read yet.`;
    json = file ? JSON.stringify(await base64Of(file)) : "";
    fault = "";
  };
  function read() {
    if (fault) throw new Error(fault);
    return json;
  }
  return [input, read];
}

function controlFor(name, schema, type) {
  const shown = (value) => (typeof value === "string" ? value : JSON.stringify(value));
  const placeholder = shown(schema.default ?? schema.examples?.[0]);
  const choices = Array.isArray(schema.enum) ? schema.enum : type === "boolean" && [true, false];
  if (choices) {
    const select = h(
      "select",
      h("option"),
      choices.map((choice) => h("option", { value: JSON.stringify(choice) }, shown(choice))),
    );
    return [select, () => select.value];
  }
  if (type === "file") return filePicker(name);
  if (type === "string" || type === "text or JSON") {
    const input = h("textarea.line", { placeholder, rows: 1, spellcheck: "false" });
    const isText = () => input.value && (type === "string" || !isJson(input.value));
    return [input, () => (isText() ? JSON.stringify(input.value) : input.value)];
  }
  const isNumber = type === "integer" || type === "number";
  const input = isNumber
    ? h("input", { placeholder, inputmode: "decimal", pattern: `\\s*${NUMBER}\\s*`, title: "A number" })
    : h("textarea.mono", {
        placeholder: placeholder ?? { array: "[]", object: "{}" }[type],
        rows: 2,
        spellcheck: "false",
      });
  function json() {
    const text = input.value.trim();
    if (text && !isJson(text)) throw new Error(`${name} is not ${isNumber ? "a number" : "valid JSON"}.`);
    return text;
  }
  return [input, json];
}
