// The controls of a resource's form.
//
// Each starts from a value in the form of the config file. A control that nobody touched gives back what it
// was given, so an edit changes nothing else.

import { randomKey } from "../lib/sign-in.js";
import { bound, focusSoon, h, ref, shallowReactive } from "../lib/view.js";

/**
 * @typedef {object} Control
 * @property {() => View} draw
 * @property {() => Json} read Gives the value as it now is, or undefined if it is empty.
 */

/** @type {Record<string, number>} */
const SECONDS = { ms: 0.001, s: 1, m: 60, h: 3600, d: 86400 };
const DURATION_PART = /(\d+(?:\.\d+)?)(ms|s|m|h|d)/g;

/** A secret that was just typed. Its class tells it from a setting that merely has the key `value`. */
export class TypedSecret {
  /** @param {string} value */
  constructor(value) {
    this.value = value;
  }
}

/**
 * `act` gets the group of fields that holds the button.
 * @type {(text: string, name: string, act: (group: Element | null) => void) => View}
 */
export function smallButton(text, name, act) {
  const onClick = (/** @type {ControlEvent} */ event) => act(event.target.closest(".group"));
  return h("button.small", { type: "button", "aria-label": name, onClick }, text);
}

/**
 * The API reads numbers from text too.
 * @param {string} label
 * @param {Json} value
 * @param {{parse?: (typed: string) => Json, show?: (value: Json) => string, readonly?: boolean}} options
 * @returns {Control}
 */
export function text(label, value, { parse = String, show = String, readonly = false } = {}) {
  const first = value === undefined ? "" : show(value);
  const typed = ref(first);
  return {
    draw: () =>
      h("textarea.line", { "aria-label": label, rows: 1, spellcheck: "false", readonly, ...bound(typed) }),
    read() {
      if (typed.value === first) return value;
      try {
        return typed.value ? parse(typed.value) : undefined;
      } catch (error) {
        throw new Error(`${label}: ${/** @type {Error} */ (error).message}`);
      }
    },
  };
}

/**
 * The API takes a duration only in seconds.
 * @param {string} typed
 */
export function seconds(typed) {
  const given = typed.trim().replace(/^[\d.]+$/, "$&s");
  if (given.replace(DURATION_PART, "")) throw new Error("write a time such as 30s, 5m or 1h30m.");
  const parts = [...given.matchAll(DURATION_PART)];
  const total = parts.reduce((sum, [, amount, unit]) => sum + Number(amount) * SECONDS[unit], 0);
  return `${Number(total.toFixed(6))}s`;
}

/** @type {(label: string, value: Json, choices: Json[], usual?: string) => Control} */
export function choice(label, value, choices, usual) {
  const chosen = ref(String(value ?? ""));
  return {
    draw: () =>
      h(
        "select",
        { "aria-label": label, ...bound(chosen) },
        h("option", { value: "" }, usual ? `the default, ${usual}` : "the default"),
        choices.map((each) => h("option", { value: String(each) }, String(each))),
      ),
    read: () => choices.find((each) => String(each) === chosen.value),
  };
}

/**
 * `isOwnKey` is for the secrets that an admin makes up, unlike those that a backend's owner hands over.
 * @type {(label: string, value: Json, isOwnKey: boolean) => Control}
 */
export function secret(label, value, isOwnKey) {
  const [typed, isMade] = [ref(""), ref(false)];
  function make(/** @type {Element | null} */ group) {
    [typed.value, isMade.value] = [randomKey(), true];
    focusSoon(group, "textarea");
  }
  const attributes = {
    "aria-label": label,
    rows: 1,
    placeholder: value ? "Stored. Type here to replace it." : "",
    spellcheck: "false",
    onFocus: (/** @type {ControlEvent} */ event) => isMade.value && event.target.select(),
  };
  return {
    draw: () =>
      h(
        "div.group.action",
        h(`textarea.line.grow.${isMade.value ? "mono" : "masked"}`, { ...attributes, ...bound(typed) }),
        isOwnKey && smallButton("Make a new key", "Make a new key", make),
        isMade.value && h("p.muted.refusal", { role: "status" }, "Copy it now. It is never shown again."),
      ),
    read: () => (typed.value ? new TypedSecret(typed.value) : value),
  };
}

/** @type {(typed: string) => string[]} */
const linesOf = (typed) => typed.split("\n").flatMap((line) => line.trim() || []);

/**
 * A list of names or patterns. Each line that is typed or pasted into a row is an item of its own.
 * @type {(label: string, values: Json[]) => Control}
 */
export function names(label, values) {
  const rows = list(label, values, (value) => text(label, value, { parse: linesOf }));
  return { draw: rows.draw, read: () => rows.read()?.flat() };
}

/** @type {(label: string, values: Json[], controlOf: (value?: Json) => Control) => Control} */
export function list(label, values, controlOf) {
  const rowOf = (/** @type {Json} */ value) => ({ key: Symbol(), ...controlOf(value) });
  const rows = shallowReactive((values.length ? values : [undefined]).map(rowOf));

  function add(/** @type {Element | null} */ group) {
    rows.push(rowOf(undefined));
    focusSoon(group, `:scope > .item:nth-child(${rows.length}) :is(textarea, select)`);
  }

  /** @type {(row: (typeof rows)[number], at: number) => View} */
  const drawRow = (row, at) =>
    h(
      "div.item",
      { key: row.key },
      row.draw(),
      smallButton("✕", `Remove this from ${label}`, (group) => {
        rows.splice(at, 1);
        focusSoon(group, ":scope > :last-child button");
      }),
    );

  return {
    draw: () =>
      h("div.group.list", rows.map(drawRow), h("div", smallButton("Add one", `Add one to ${label}`, add))),
    read() {
      const items = rows.map((row) => row.read()).filter((item) => item !== undefined);
      return items.length ? items : undefined;
    },
  };
}

/** @type {(label: string, value: object, controlOf: (value?: Json) => Control) => Control} */
export function map(label, value, controlOf) {
  const pairs = list(label, Object.entries(value), ([key, inner] = []) => {
    const [name, control] = [text(`Key in ${label}`, key), controlOf(inner)];
    return {
      draw: () => h("div.pair", name.draw(), control.draw()),
      read: () => name.read() && [name.read(), control.read() ?? ""],
    };
  });
  return { draw: pairs.draw, read: () => pairs.read() && Object.fromEntries(pairs.read()) };
}
