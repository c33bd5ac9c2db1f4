// Writes a resource as YAML for a config file. The console never reads YAML.

import { TypedSecret } from "./controls.js";

// Text that YAML reads back as the same text without quotes.
const PLAIN = /^(?!(?:true|false|null|yes|no|on|off|y|n)$)[a-z][\w./-]*$/i;

/** @param {Json} value */
const scalar = (value) => (typeof value === "string" && PLAIN.test(value) ? value : JSON.stringify(value));
/** @param {Json} value */
const isBlock = (value) => value !== null && typeof value === "object" && Object.keys(value).length > 0;

/** @type {(value: Json) => string[]} */
function lines(value) {
  if (!isBlock(value)) return [scalar(value)];
  if (Array.isArray(value)) {
    return value.flatMap((item) => lines(item).map((line, index) => (index ? "  " : "- ") + line));
  }
  return Object.entries(value).flatMap(([key, inner]) =>
    isBlock(inner)
      ? [`${scalar(key)}:`, ...lines(inner).map((line) => `  ${line}`)]
      : [`${scalar(key)}: ${scalar(inner)}`],
  );
}

/**
 * The YAML of a resource. It holds no secret: a file names each by its variable.
 * @param {string} kind
 * @param {Json} stored
 */
export function fileText(kind, stored) {
  const { etag, metadata, files, ...resource } = stored;
  /** @type {(key: string, value: Json) => Json} */
  const named = (key, value) =>
    value instanceof TypedSecret || typeof value?.redacted === "string"
      ? { env: `YOUR_${key.toUpperCase().replace(/\W/g, "_")}` }
      : value;
  return `${lines({ [kind]: [JSON.parse(JSON.stringify(resource, named))] }).join("\n")}\n`;
}
