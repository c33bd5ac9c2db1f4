// The kinds of resource, as the config's JSON Schema describes them.

import { ask } from "../lib/api.js";
import { capitalized } from "../lib/format.js";

/**
 * The keys with which a new resource's form starts, and which its row in the list shows.
 * @type {Record<string, string[] | undefined>}
 */
const USUAL_KEYS = {
  backends: ["urls", "openapi"],
  identities: ["groups", "api_key"],
  policies: ["subjects", "allow", "deny"],
  issuers: ["url"],
  toolsets: ["tools", "pinned_for"],
  limits: ["subjects", "tools", "rate"],
  rewrite_rules: ["pattern", "words"],
  prerequisites: ["tool", "requires", "argument"],
  admins: ["subjects", "role", "scope"],
  approvals: ["tools", "when", "by"],
  guards: ["tools", "inspect", "find", "action"],
};

/** @type {Json} */
let schema;

/** @param {string} kind */
export const wordsFor = (kind) => kind.replaceAll("_", " ");

/**
 * @param {string} kind
 * @param {AbortSignal} signal
 */
export async function describe(kind, signal) {
  schema ??= await ask("schema.json", { signal });
  const kinds = Object.keys(schema.properties).filter((each) => schema.properties[each].items);
  if (!kinds.includes(kind)) throw new Error(`There is no kind of resource called ${kind}.`);
  /** @type {string} */
  const message = schema.properties[kind].items.$ref.split("/").at(-1);
  return {
    kinds,
    definitions: schema.definitions,
    /** The name in the API's methods for one, as in `GetPolicy`, and for several, as in `ListPolicies`. */
    message,
    plural: kind.split("_").map(capitalized).join(""),
    /** The field that holds one in a request to write it. */
    field: kind === "admins" ? "admin" : message[0].toLowerCase() + message.slice(1),
    usualKeys: USUAL_KEYS[kind] ?? [],
  };
}
