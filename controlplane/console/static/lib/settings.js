// A form for any resource, built from the config's JSON Schema.
//
// Each control is `{element, read}`, and starts from a value in the form of the config file. `read()` gives the
// value as it now is, or undefined if it is empty. A control that nobody touched gives back what it was given,
// so an edit changes nothing else.

import { h } from "./dom.js";
import { randomKey } from "./sign-in.js";
import { withCode } from "./widgets.js";

const SECONDS = { ms: 0.001, s: 1, m: 60, h: 3600, d: 86400 };
const DURATION_PART = /(\d+(?:\.\d+)?)(ms|s|m|h|d)/g;
// The secrets that the gateway's admin makes up, unlike those that a backend's owner hands over.
const OWN_KEYS = ["api_key", "key"];

const button = (label, onclick, name = label) =>
  h("button.small", { type: "button", onclick, "aria-label": name }, label);

/** A secret that was just typed. Its class tells it from a setting that merely has the key `value`. */
export class TypedSecret {
  constructor(value) {
    this.value = value;
  }
}

export class Settings {
  constructor(schema) {
    this.definitions = schema.definitions;
  }

  /** A message's form. It shows the keys that are set and those of `shown`, and offers to add the others. */
  message(title, value, shown = []) {
    const { properties } = this.definitions[title];
    const controls = new Map();
    const rows = h("div.fields");
    const more = h("select", { "aria-label": `Add a setting to ${title}` });

    const add = (key) => {
      // An issuer's `ca` is a secret only in a file. The API takes its text.
      const schema = title === "Issuer" && key === "ca" ? {} : properties[key];
      const isOwnKey = ["Identity", "ApiKey"].includes(title) && OWN_KEYS.includes(key);
      const control = this.control(key, schema, value[key], isOwnKey);
      const option = [...more.options].find((each) => each.value === key);
      const remove = () => {
        controls.delete(key);
        row.remove();
        option.disabled = false;
        more.focus();
      };
      const row = h(
        "div.setting",
        h("header", h("strong.mono.grow", key), key !== "name" && button("Remove", remove, `Remove ${key}`)),
        h("p.muted", withCode(properties[key].description ?? "")),
        control.element,
      );
      option.disabled = true;
      controls.set(key, control);
      rows.append(row);
      return row;
    };

    const keys = Object.keys(properties);
    more.append(h("option", { value: "" }, "Another setting…"), ...keys.map((key) => h("option", key)));
    for (const key of keys) if (key in value || shown.includes(key)) add(key);
    const addChosen = () => {
      if (more.value) add(more.value).querySelector("input, textarea, select")?.focus();
      more.value = "";
    };
    return {
      element: h("div.fields", rows, h("div.action", more, button("Add", addChosen, `Add to ${title}`))),
      read: () => present([...controls].map(([key, control]) => [key, control.read()])),
    };
  }

  control(label, schema, value, isOwnKey = false) {
    const title = (schema.$ref ?? schema.allOf?.[0].$ref)?.split("/").at(-1);
    if (title === "Secret") return secret(label, value, isOwnKey);
    if (title) {
      const inner = this.message(title, value ?? {}, title === "ApiKey" ? ["key"] : []);
      return { element: h("fieldset", { "aria-label": label }, inner.element), read: inner.read };
    }
    if (schema.items) return list(label, value ?? [], (item) => this.control(label, schema.items, item));
    if (schema.additionalProperties) return this.map(label, schema.additionalProperties, value ?? {});
    if (schema.enum || schema.type === "boolean") return choice(label, schema.enum ?? [true, false], value);
    if (schema.type === "object") return text(label, value, JSON.parse, JSON.stringify);
    if (schema.examples?.includes("30s")) return text(label, value, seconds);
    return text(label, value, String);
  }

  map(label, schema, value) {
    const pairs = list(label, Object.entries(value), ([key, inner] = []) => {
      const [name, control] = [text(`Key in ${label}`, key, String), this.control(label, schema, inner)];
      return {
        element: h("div.pair", name.element, control.element),
        read: () => name.read() && [name.read(), control.read() ?? ""],
      };
    });
    return { element: pairs.element, read: () => pairs.read() && Object.fromEntries(pairs.read()) };
  }
}

const present = (entries) => Object.fromEntries(entries.filter(([, value]) => value !== undefined));

/** The API reads numbers from text too. */
function text(label, value, parse, show = (given) => String(given)) {
  const element = h("textarea.line", { "aria-label": label, rows: 1, spellcheck: "false" });
  element.value = value === undefined ? "" : show(value);
  const first = element.value;
  function read() {
    if (element.value === first) return value;
    try {
      return element.value ? parse(element.value) : undefined;
    } catch (error) {
      throw new Error(`${label}: ${error.message}`);
    }
  }
  return { element, read };
}

function seconds(typed) {
  const given = typed.trim().replace(/^[\d.]+$/, "$&s");
  if (given.replace(DURATION_PART, "")) throw new Error("write a time such as 30s, 5m or 1h30m.");
  const total = [...given.matchAll(DURATION_PART)].reduce((sum, [, n, unit]) => sum + n * SECONDS[unit], 0);
  return `${Number(total.toFixed(6))}s`;
}

function choice(label, choices, value) {
  const options = choices.map((each) => h("option", { selected: each === value }, String(each)));
  const element = h("select", { "aria-label": label }, h("option", "the default"), options);
  return { element, read: () => choices[element.selectedIndex - 1] };
}

function secret(label, value, isOwnKey) {
  const placeholder = value ? "Stored. Type here to replace it." : "";
  const input = h("textarea.line.masked.grow", {
    "aria-label": label,
    rows: 1,
    placeholder,
    spellcheck: "false",
  });
  const note = h("span.muted", { role: "status" });
  const generate = () => {
    input.value = randomKey();
    input.classList.remove("masked");
    input.select();
    note.textContent = "Copy it now. It is never shown again.";
  };
  return {
    element: h("div.action", input, isOwnKey && [button("Make a new key", generate), note]),
    read: () => (input.value ? new TypedSecret(input.value) : value),
  };
}

function list(label, values, controlOf) {
  const controls = new Set();
  const rows = h("div.fields");
  function add(value) {
    const control = controlOf(value);
    const remove = () => {
      controls.delete(control);
      row.remove();
      more.focus();
    };
    const row = h("div.item", control.element, button("✕", remove, `Remove this from ${label}`));
    controls.add(control);
    rows.append(row);
    return row;
  }
  const more = button(
    "Add one",
    () => add().querySelector("textarea, select").focus(),
    `Add one to ${label}`,
  );
  for (const value of values.length ? values : [undefined]) add(value);
  function read() {
    const items = [...controls].map((control) => control.read()).filter((item) => item !== undefined);
    return items.length ? items : undefined;
  }
  return { element: h("div.fields", rows, h("div", more)), read };
}
