// The kinds of resource, as the config's JSON Schema describes them.

import { ask } from "../lib/api.js";
import { capitalized } from "../lib/format.js";

/**
 * What one of each kind is called, and the keys with which its form starts and which its row in a list shows.
 * @type {Record<string, {noun: string, usualKeys: string[]} | undefined>}
 */
const KINDS = {
  backends: { noun: "backend", usualKeys: ["urls", "openapi"] },
  identities: { noun: "identity", usualKeys: ["groups", "api_key"] },
  policies: { noun: "policy", usualKeys: ["subjects", "allow", "deny"] },
  issuers: { noun: "issuer", usualKeys: ["url"] },
  toolsets: { noun: "toolset", usualKeys: ["tools", "pinned_for"] },
  limits: { noun: "limit", usualKeys: ["subjects", "tools", "rate"] },
  rewrite_rules: { noun: "rewrite rule", usualKeys: ["pattern", "words"] },
  prerequisites: { noun: "prerequisite", usualKeys: ["tool", "requires", "argument"] },
  admins: { noun: "admin role", usualKeys: ["subjects", "role", "scope"] },
  approvals: { noun: "approval rule", usualKeys: ["tools", "when", "by"] },
  guards: { noun: "guard", usualKeys: ["tools", "inspect", "find", "action"] },
};
const OWNERS_KINDS = ["identities", "issuers", "admins"];
// The source of the identity and the policy that a new gateway starts with. It is no file.
export const STARTER_SOURCE = "toolway up";

/** @type {Json} */
let schema;

/** @param {string} kind */
export const titleOf = (kind) => capitalized(kind.replaceAll("_", " "));
/** @param {string} kind */
export const nounOf = (kind) => KINDS[kind]?.noun ?? "resource";
/**
 * Only an owner may write these, and a team sees none of them.
 * @param {string} kind
 */
export const isOwnersKind = (kind) => OWNERS_KINDS.includes(kind);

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
    usualKeys: KINDS[kind]?.usualKeys ?? [],
  };
}
