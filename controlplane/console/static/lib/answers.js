// What a page has asked the control plane, as state that it can draw.

import { isLost, messageOf } from "./api.js";
import { live } from "./live.js";
import { ref, shallowReactive, watch, watchEffect } from "./view.js";

/**
 * @template T
 * @typedef {{value: T | undefined, error: string, isBusy: boolean, reload(): void}} Answer
 */

/**
 * Runs `ask` now, and again whenever some state changes that it read before its first `await`. Each run drops
 * the one before. A run that did not reach the control plane is repeated once that answers again.
 * @template T
 * @param {(signal: AbortSignal) => Promise<T>} ask
 * @returns {Answer<T>}
 */
export function answerTo(ask) {
  const runs = ref(0);
  /** @type {Answer<T>} */
  const answer = shallowReactive({ value: undefined, error: "", isBusy: true, reload: () => runs.value++ });
  let wasLost = false;

  watchEffect(async (onCleanup) => {
    const run = new AbortController();
    onCleanup(() => run.abort());
    // Reading it makes `reload` a cause to run again.
    void runs.value;
    [answer.isBusy, wasLost] = [true, false];
    const outcome = await ask(run.signal).then(
      (value) => ({ value, error: "", lost: false }),
      (error) => ({ value: undefined, error: messageOf(error), lost: isLost(error) }),
    );
    if (run.signal.aborted) return;
    [answer.value, answer.error, answer.isBusy, wasLost] = [
      outcome.value,
      outcome.error,
      false,
      outcome.lost,
    ];
  });
  watch(
    () => live.time,
    () => wasLost && answer.reload(),
  );
  return answer;
}
