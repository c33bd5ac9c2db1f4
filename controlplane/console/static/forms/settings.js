// A form for any resource, built from the config's JSON Schema.

import { bound, focusSoon, h, ref, shallowReactive } from "../lib/view.js";
import { withCode } from "../parts/widgets.js";
import { choice, list, map, names, seconds, secret, smallButton, text } from "./controls.js";

/** @typedef {import("./controls.js").Control} Control */

const OWN_KEYS = ["Identity.api_key", "ApiKey.key"];

/**
 * A message's form. It shows the keys that are set and those of `usual`, and offers to add the others.
 * @param {Json} definitions The schemas of all messages, by title.
 * @param {string} title
 * @param {Json} value
 * @param {string[]} usual
 * @returns {Control}
 */
export function messageForm(definitions, title, value, usual = []) {
  const { properties, required = [], maxProperties = Infinity } = definitions[title];
  const keys = Object.keys(properties);
  const chosen = ref("");

  /** @type {(key: string) => [string, Control]} */
  function settingOf(key) {
    // A stored resource keeps its name. An issuer's `ca` is a secret only in a file, and the API takes its text.
    if (required.includes(key)) return [key, text(key, value[key], { readonly: "etag" in value })];
    if (`${title}.${key}` === "Issuer.ca") return [key, text(key, value[key])];
    return [
      key,
      controlFor(definitions, key, properties[key], value[key], OWN_KEYS.includes(`${title}.${key}`)),
    ];
  }

  const shownFirst = keys.filter((key) => key in value || usual.includes(key) || required.includes(key));
  const settings = shallowReactive(new Map(shownFirst.map(settingOf)));

  function add(/** @type {Element | null} */ group) {
    if (!chosen.value) return;
    settings.set(...settingOf(chosen.value));
    chosen.value = "";
    focusSoon(group, `:scope > .setting:nth-child(${settings.size}) :is(textarea, select)`);
  }

  /** @param {[string, Control]} setting */
  function drawSetting([key, control]) {
    const remove = smallButton("Remove", `Remove ${key}`, (group) => {
      settings.delete(key);
      focusSoon(group, ":scope > .action select");
    });
    return h(
      "div.setting",
      { key },
      h("header", h("strong.mono.grow", key), !required.includes(key) && remove),
      h("p.muted", withCode(properties[key].description ?? "")),
      control.draw(),
    );
  }

  function drawOthers() {
    const others = keys.filter((key) => !settings.has(key));
    const options = others.map((key) => h("option", { value: key }, key));
    const attributes = { "aria-label": `Add a setting to ${title}`, ...bound(chosen) };
    return (
      others.length > 0 &&
      settings.size < maxProperties &&
      h(
        "div.action",
        h("select", attributes, h("option", { value: "" }, "Another setting…"), options),
        smallButton("Add", `Add to ${title}`, add),
      )
    );
  }

  return {
    draw: () => h("div.group.fields", [...settings].map(drawSetting), drawOthers()),
    read: () =>
      Object.fromEntries(
        [...settings]
          .map(([key, control]) => [key, control.read()])
          .filter(([, value]) => value !== undefined),
      ),
  };
}

/** @type {(definitions: Json, label: string, schema: Json, value: Json, isOwnKey?: boolean) => Control} */
function controlFor(definitions, label, schema, value, isOwnKey = false) {
  const title = (schema.$ref ?? schema.allOf?.[0].$ref)?.split("/").at(-1);
  const inner = schema.items ?? schema.additionalProperties;
  const innerControl = (/** @type {Json} */ item) => controlFor(definitions, label, inner, item);
  if (title === "Secret") return secret(label, value, isOwnKey);
  if (title) {
    const form = messageForm(definitions, title, value ?? {}, title === "ApiKey" ? ["key"] : []);
    return { draw: () => h("fieldset", { "aria-label": label }, form.draw()), read: form.read };
  }
  // An argument of a command may be a script of several lines.
  if (schema.items?.type?.includes("number") && label !== "command") return names(label, value ?? []);
  if (schema.items) return list(label, value ?? [], innerControl);
  if (schema.additionalProperties) return map(label, value ?? {}, innerControl);
  if (schema.enum) return choice(label, value, schema.enum, schema.default);
  if (schema.type === "boolean") return choice(label, value, [true, false]);
  if (schema.type === "object") return text(label, value, { parse: JSON.parse, show: JSON.stringify });
  return text(label, value, schema.examples?.includes("30s") ? { parse: seconds } : {});
}
