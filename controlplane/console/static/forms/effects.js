// What an edit gives or takes besides tools: keys, roles, and the identity that a new gateway starts with.

import { asInFile } from "../lib/api.js";
import { count } from "../lib/format.js";
import { isOwner } from "../lib/live.js";
import { who } from "../parts/plan.js";
import { chip } from "../parts/widgets.js";
import { TypedSecret } from "./controls.js";
import { STARTER_SOURCE } from "./kinds.js";

/**
 * A resource that does not exist before or after the edit is `{}`.
 * @type {(kind: string, before: Json, after: Json) => Promise<() => View[]>}
 */
export async function furtherEffects(kind, before, after) {
  if (kind === "identities") return () => keyChanges(before, after);
  if (kind === "admins") return () => roleChanges(before, after);
  if (kind === "policies" && !before.name && (await hasStarterPolicy())) {
    const why = " The first policy of your own ends this identity, and its key.";
    return () => [[who(["identity:default"]), " ", chip("loses every tool", "bad"), why]];
  }
  return () => [];
}

async function hasStarterPolicy() {
  const { policies = [] } = isOwner() ? await asInFile("ListPolicies", { pageSize: 1 }) : {};
  return policies[0]?.metadata?.source === STARTER_SOURCE;
}

/** @type {(before: Json, after: Json) => View[]} */
function keyChanges(before, after) {
  /** @type {(identity: Json) => Json[]} */
  const keysOf = ({ api_key, api_keys = [] }) =>
    [api_key, ...api_keys.map((/** @type {Json} */ each) => each.key)].filter(Boolean);
  const made = keysOf(after).filter((key) => key instanceof TypedSecret).length;
  const revoked = keysOf(before).length - (keysOf(after).length - made);
  const line = [
    who([`identity:${after.name ?? before.name}`]),
    " ",
    made > 0 && chip(`gains ${count(made, "key")}`, "warn"),
    revoked > 0 && [
      chip(`loses ${count(revoked, "key")}`, "bad"),
      " A client that sends a lost key is refused.",
    ],
  ];
  return made + revoked > 0 ? [line] : [];
}

/** @type {(before: Json, after: Json) => View[]} */
function roleChanges(before, after) {
  /** @type {(admin: Json) => string} */
  const roleOf = ({ role = "viewer", scope = ["everything"] }) => `${role} of ${scope.join(", ")}`;
  /** @type {(verb: string, tone: string, admin: Json, other: Json) => View[]} */
  function difference(verb, tone, admin, other) {
    const kept = roleOf(admin) === roleOf(other) ? (other.subjects ?? []) : [];
    const subjects = (admin.subjects ?? []).filter((/** @type {string} */ each) => !kept.includes(each));
    return subjects.length ? [[who(subjects), " ", chip(`${verb} a role`, tone), ` ${roleOf(admin)}`]] : [];
  }
  return [...difference("gains", "warn", after, before), ...difference("loses", "bad", before, after)];
}
