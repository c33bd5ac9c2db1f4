// The controls by which a page is narrowed: to some words, a backend, or one caller's view.

import { answerTo } from "../lib/answers.js";
import { api } from "../lib/api.js";
import { isScoped, live } from "../lib/live.js";
import { bound, component, computed, h, onUnmounted, ref, watch } from "../lib/view.js";

/** @typedef {{label: string, value: string | undefined, onChange(value: string): void}} Picker */

const TYPING_MS = 150;
// The API's largest page. Any other identity can be typed.
const IDENTITIES_LISTED = 1000;
const OTHER = "other";

/** Reports what was typed once the typing pauses. */
export const SearchBox = component((/** @type {Picker} */ first) => {
  const text = ref(first.value ?? "");
  let timer = 0;
  watch(text, () => {
    clearTimeout(timer);
    timer = setTimeout(() => first.onChange(text.value), TYPING_MS);
  });
  onUnmounted(() => clearTimeout(timer));
  return ({ label }) =>
    h("input.grow", {
      type: "search",
      "aria-label": label,
      placeholder: label,
      spellcheck: "false",
      ...bound(text),
    });
});

/** @type {(picker: Picker, choices: string[][]) => View} Each choice is a value and its text. */
export function select({ label, value = "", onChange }, choices) {
  return h(
    "select",
    {
      "aria-label": label,
      value,
      onChange: (/** @type {ControlEvent} */ event) => onChange(event.target.value),
    },
    choices.map(([value, text = value]) => h("option", { value }, text)),
  );
}

/** The backends' names in order, as one text, so that a poll that changes none draws nothing. */
const backendNames = computed(() =>
  live.backends
    .map(({ name }) => name)
    .sort()
    .join(" "),
);

/** The backend that a scoped admin's search starts with, since it must name one. */
export const ownBackend = computed(() => (isScoped() ? backendNames.value.split(" ")[0] : ""));

/**
 * A `value` that names no backend is kept, so that the page says so.
 * @type {(value: string | undefined, onChange: Picker["onChange"], offersAll?: boolean) => View}
 */
export function backendPicker(value, onChange, offersAll = true) {
  const names = [...new Set([...backendNames.value.split(" "), value ?? ""])].filter(Boolean);
  const all = offersAll ? [["", "All backends"]] : [];
  return select({ label: "Backend", value, onChange }, [...all, ...names.map((name) => [name])]);
}

/** The subjects whose view can be taken, the admin's own first. */
export function knownSubjects() {
  const own = live.profile?.isUser ? [live.profile.subject] : [];
  return answerTo(async (signal) => {
    const { identities } = await api("ListIdentities", { pageSize: IDENTITIES_LISTED }, signal);
    const groups = identities.flatMap((identity) => identity.groups.map((group) => `group:${group}`));
    return [
      ...new Set([...own, ...identities.map(({ name }) => `identity:${name}`), ...groups, "anonymous"]),
    ];
  });
}

/**
 * @typedef {object} SubjectChoices
 * @property {string[]} [subjects]
 * @property {string[][]} [extra] Further values with their texts, which are listed first.
 * @property {boolean} [isClosed] No other subject can be typed.
 */

export const SubjectPicker = component((/** @type {Picker & SubjectChoices} */ _) => {
  const isTyping = ref(false);
  return ({ label, value = "", onChange, subjects = [], extra = [], isClosed }) => {
    const listed = [...extra, ...subjects.map((subject) => [subject])];
    const isOther = isTyping.value || (value !== "" && !listed.some(([each]) => each === value));
    function choose(/** @type {string} */ chosen) {
      isTyping.value = chosen === OTHER;
      if (!isTyping.value) onChange(chosen);
    }
    const typed = h("input", {
      "aria-label": "Subject",
      placeholder: "jwt:ISSUER/SUB or group:NAME",
      defaultValue: isTyping.value ? "" : value,
      onChange: (/** @type {ControlEvent} */ event) => onChange(event.target.value.trim()),
    });
    const choices = isClosed ? listed : [...listed, [OTHER, "Someone else…"]];
    return h(
      "div.picker",
      h("span.muted", label),
      select({ label, value: isOther ? OTHER : value, onChange: choose }, choices),
      isOther && typed,
    );
  };
});
