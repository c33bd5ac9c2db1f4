// A list of things that wait for a decision.
//
// A card never moves or changes while the page is open: a new one goes at the end, and one that no longer
// waits says so in its verdict. So no click can land on something unread.

import { messageOf } from "../lib/api.js";
import { number } from "../lib/format.js";
import { live } from "../lib/live.js";
import { h, shallowReactive, watch } from "../lib/view.js";
import { card, empty, failure } from "./widgets.js";

// Bounds the cards that wait at one time. Further ones are added as these are decided.
const MAX_WAITING = 20;

/**
 * One card's state. Its `verdict` is empty until it is decided here, or no longer waits.
 * @template Item
 * @typedef {{item: Item, verdict: string}} Entry
 */

/**
 * Gives the function that draws the list.
 * @template Item
 * @param {object} source
 * @param {(shown: string[]) => Promise<Map<string, () => Promise<Item | undefined>>>} source.waiting How to
 *   get each item that waits now, by its key. It may leave some out, but none of those that are shown.
 * @param {(entry: Entry<Item>) => View} source.draw
 * @param {string} source.gone The verdict on an item that stopped waiting by itself.
 * @param {() => View} source.none
 */
export function queue({ waiting, draw, gone, none }) {
  /** @type {Entry<Item>[]} */
  const entries = shallowReactive([]);
  /** @type {Map<string, Entry<Item>>} The entries whose items waited at the last look. */
  const current = new Map();
  const state = shallowReactive({ error: "", isLoaded: false, further: 0 });
  let isLoading = false;

  async function renew() {
    const getters = await waiting([...current.keys()]);
    for (const [key, entry] of current) {
      if (getters.has(key)) continue;
      entry.verdict ||= gone;
      current.delete(key);
    }
    const fresh = [...getters].filter(([key]) => !current.has(key));
    const room = MAX_WAITING - entries.filter((entry) => !entry.verdict).length;
    const got = await Promise.all(
      fresh.slice(0, room).map(async ([key, get]) => ({ key, item: await get() })),
    );
    for (const { key, item } of got) {
      if (!item) continue;
      const entry = shallowReactive({ item, verdict: "" });
      current.set(key, entry);
      entries.push(entry);
    }
    Object.assign(state, { error: "", isLoaded: true, further: fresh.length - got.length });
  }

  async function look() {
    if (isLoading) return;
    isLoading = true;
    await renew().catch((error) => Object.assign(state, { error: messageOf(error) }));
    isLoading = false;
  }

  watch(() => live.time, look, { immediate: true });
  return () => [
    entries.map(draw),
    state.further > 0 && empty(`${number(state.further)} more will be added as these are decided.`),
    failure(state.error),
    !entries.length && !state.error && card(null, state.isLoaded ? none() : empty("Loading…")),
  ];
}

/** @param {string} verdict */
export const verdictLine = (verdict) => h("p.verdict", { role: "status" }, verdict);
