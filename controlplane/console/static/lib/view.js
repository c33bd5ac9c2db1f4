// How the pages use Vue. They are render functions, since templates would need a build step or `eval`.
// A string only ever becomes a text node or an attribute's value.

import "./no-markup.js";

import Vue from "../vue.js";

export const { computed, createApp, nextTick, onMounted, onUnmounted, ref } = Vue;
export const { shallowReactive, shallowRef, watch, watchEffect } = Vue;

// Characters that a model reads and a person does not see, such as tag characters and direction overrides.
// Joiners, direction marks and soft hyphens belong to ordinary writing.
const UNSEEN = /(?![\t\n\r\u00ad\u200c-\u200f])(?:[\p{Cf}\p{Cc}]|[\u{e0100}-\u{e01ef}])/gu;

/** @param {string} character */
const spelled = (character) => `⟨U+${character.codePointAt(0)?.toString(16).toUpperCase().padStart(4, "0")}⟩`;

/** @type {(view: View) => View} */
function legible(view) {
  if (Array.isArray(view)) return view.map(legible);
  return typeof view === "string" ? view.replace(UNSEEN, spelled) || null : view;
}

/**
 * `h("a.chip.ok", {href}, "text", child)`. The attributes may be left out.
 * @param {string} selector
 * @param {View | Record<string, unknown>} [first]
 * @param {View[]} rest
 */
export function h(selector, first, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const hasAttributes = first?.constructor === Object && !Vue.isVNode(first);
  const children = hasAttributes ? rest : [/** @type {View} */ (first), ...rest];
  const attributes = {
    class: classes.join(" ") || undefined,
    .../** @type {object} */ (hasAttributes && first),
  };
  return Vue.h(tag, attributes, children.map(legible));
}

/**
 * Makes a component. `setup` runs once with the first props, creates the state, and gives the function that
 * draws it from the current props. Placing the component under another `key` starts it anew.
 * @template Props
 * @param {(first: Props) => (props: Props) => View} setup
 * @returns {(props: Props, key?: string | number) => View}
 */
export function component(setup) {
  const definition = Vue.defineComponent({
    props: ["given"],
    setup(props) {
      const draw = setup(props.given);
      return () => legible(draw(props.given));
    },
  });
  return (given, key) => Vue.h(definition, { given, key });
}

/**
 * The attributes that tie a text control or a select to `text`.
 * @param {{value: string}} text
 */
export const bound = (text) => ({
  value: text.value,
  onInput(/** @type {ControlEvent} */ event) {
    text.value = event.target.value;
  },
});

/**
 * The attributes of a checkbox that is tied to `flag`.
 * @param {{value: boolean}} flag
 */
export const ticked = (flag) => ({
  type: "checkbox",
  checked: flag.value,
  onChange(/** @type {ControlEvent} */ event) {
    flag.value = event.target.checked;
  },
});

/**
 * Focuses the first match of `selector`, once the changes so far are drawn.
 * @param {ParentNode | null} within
 * @param {string} selector
 */
export async function focusSoon(within, selector) {
  await nextTick();
  const element = within?.querySelector(selector);
  if (element instanceof HTMLElement) element.focus();
}
