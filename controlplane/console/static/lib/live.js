// Who is signed in, and the cluster's state, asked for again as often as workers report.

import { api, messageOf } from "./api.js";
import { clusterOf, NO_CLUSTER } from "./cluster.js";
import { shallowReactive } from "./view.js";

const POLL_MS = 2000;
// A control plane that is frozen, not gone, shows as such after this long.
const PATIENCE_MS = 10_000;

export const live = shallowReactive({
  ...NO_CLUSTER,
  /** @type {Api.Profile | null} */
  profile: null,
  /** Why the figures are stale, if they are. */
  fault: "",
  /** When the control plane last answered. */
  time: new Date(),
});

let timer = 0;
// Polls may overtake each other. One is dropped if a later one was answered, or if its user has signed out.
let [lastAsked, lastSettled] = [0, 0];

/** @type {(scope: string[] | undefined, name: string) => boolean} */
const holds = (scope = [], name) =>
  scope.some((entry) => (entry.endsWith("*") ? name.startsWith(entry.slice(0, -1)) : entry === name));

// These only choose which controls to offer. The control plane decides on each request.
export const mayEdit = (/** @type {string} */ name) => holds(live.profile?.mayEdit, name);
export const mayEditSomething = () => Boolean(live.profile?.mayEdit.length);
export const mayPlan = () => Boolean(live.profile?.mayPlan.length);
export const isOwner = () => live.profile?.role === "owner";
export const isScoped = () => !live.scope.includes("*");

/** Asks once, and throws if that fails. From its first success on, it asks again by itself. */
export async function load() {
  const [turn, signal] = [++lastAsked, AbortSignal.timeout(PATIENCE_MS)];
  try {
    const profile = await api("GetProfile", {}, signal);
    const cluster = profile.role ? clusterOf(await api("GetOverview", {}, signal), live.rates) : NO_CLUSTER;
    if (turn <= lastSettled) return;
    lastSettled = turn;
    Object.assign(live, cluster, { profile, fault: "", time: new Date() });
    pollLater();
  } catch (error) {
    if (turn > lastSettled) throw error;
  }
}

export async function poll() {
  if (!live.profile) return;
  try {
    if (!document.hidden) await load();
  } catch (error) {
    live.fault = messageOf(error);
  }
  pollLater();
}

function pollLater() {
  clearTimeout(timer);
  timer = setTimeout(poll, POLL_MS);
}

export function forget() {
  lastSettled = lastAsked;
  Object.assign(live, NO_CLUSTER, { profile: null, fault: "" });
}
