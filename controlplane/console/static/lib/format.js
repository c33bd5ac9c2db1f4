// Numbers, times and JSON, for people.

const whole = new Intl.NumberFormat("en");
const rounded = new Intl.NumberFormat("en", { maximumSignificantDigits: 3, notation: "compact" });
const relative = new Intl.RelativeTimeFormat("en");
const moment = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });
/** @type {[Intl.RelativeTimeFormatUnit, number][]} */
const UNITS = [
  ["day", 86400],
  ["hour", 3600],
  ["minute", 60],
];
// Deeper levels are indented no further, so that the text grows in step with its input.
const MAX_INDENT = 40;

/** @param {number | string} value The API gives 64-bit numbers as text. */
export const number = (value) => whole.format(Number(value));
/** @type {(value: number | string, noun: string) => string} */
export const count = (value, noun) => `${number(value)} ${noun}${Number(value) === 1 ? "" : "s"}`;
/** @param {number} value */
export const rate = (value) => rounded.format(Math.round(value * 10) / 10);
/** @param {string} version */
export const versionOf = (version) => version.split("/").at(-1) || "none";
/** @param {string} word */
export const capitalized = (word) => word.charAt(0).toUpperCase() + word.slice(1);

/** @param {string | number | undefined} time */
export const local = (time) => (time ? moment.format(new Date(time)) : "");
/** @param {string} text */
export const withLocalTimes = (text) =>
  text.replace(/\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ/g, (time) => (Date.parse(time) ? local(time) : time));

/** @param {Blob} file */
export async function base64Of(file) {
  return btoa(
    Array.from(new Uint8Array(await file.arrayBuffer()), (byte) => String.fromCharCode(byte)).join(""),
  );
}

/** @param {number | undefined} ms */
export function duration(ms) {
  if (!ms) return "–";
  return ms < 1000 ? `${rounded.format(Math.round(ms * 100) / 100)} ms` : `${rounded.format(ms / 1000)} s`;
}

/** @param {string | undefined} time */
export function ago(time) {
  if (!time) return "never";
  const seconds = Math.max(0, (Date.now() - Date.parse(time)) / 1000);
  const [unit, size] = UNITS.find(([, size]) => seconds >= size) ?? ["second", 1];
  return relative.format(-Math.floor(seconds / size), unit);
}

/** @param {string} text */
export function isJson(text) {
  try {
    JSON.parse(text);
    return true;
  } catch {
    return false;
  }
}

/**
 * Indents JSON without parsing it, which would round numbers past 2^53.
 * @param {string} json
 */
export function pretty(json) {
  let depth = 0;
  function line(/** @type {number} */ step) {
    depth += step;
    return `\n${"  ".repeat(Math.min(depth, MAX_INDENT))}`;
  }
  return json.replace(/"[^"\\]*(?:\\.[^"\\]*)*"|[[{]\s*[\]}]|[[\]{},:]|\s+/g, (token) => {
    if (token === "{" || token === "[") return token + line(1);
    if (token === "}" || token === "]") return line(-1) + token;
    if (token === ",") return token + line(0);
    return token === ":" ? ": " : token.trim();
  });
}
