// Controls that change something. Each acts once, and only on what its user had before their eyes.

import { isLost, messageOf } from "../lib/api.js";
import { component, h, onUnmounted, shallowReactive } from "../lib/view.js";
import { failure } from "./widgets.js";

/**
 * @typedef {object} ActionProps
 * @property {string} label
 * @property {(signal: AbortSignal) => unknown} run The signal tells that the button has left the screen.
 * @property {"primary" | "danger" | "plain"} [kind]
 * @property {boolean} [isAllowed]
 * @property {boolean} [isDone] There is nothing left for it to do.
 * @property {boolean} [onlyReads] It can be repeated safely, even if its reply was lost.
 */

/**
 * The second click of a double click. It may land on a button that has only just appeared.
 * @param {MouseEvent} event
 */
export const isRepeat = (event) => event.detail > 1;

/** The state of a request that must not overlap with itself. */
export function attempt() {
  const state = shallowReactive({
    isBusy: false,
    error: "",
    /** @type {(run: () => unknown, onlyReads?: boolean) => Promise<void>} */
    async start(run, onlyReads = false) {
      if (state.isBusy) return;
      [state.isBusy, state.error] = [true, ""];
      try {
        await run();
      } catch (error) {
        const doubt = isLost(error) && !onlyReads;
        state.error =
          messageOf(error) + (doubt ? " The request may have run. Check before you repeat it." : "");
      }
      state.isBusy = false;
    },
  });
  return state;
}

/** A button that shows a refusal beside itself. It is never `disabled` once in use, which would drop the focus. */
export const Action = component((/** @type {ActionProps} */ _) => {
  const [state, life] = [attempt(), new AbortController()];
  onUnmounted(() => life.abort());
  return ({ label, run, kind = "plain", isAllowed = true, isDone = false, onlyReads }) => [
    h(
      `button.${kind}`,
      {
        type: "button",
        disabled: !isAllowed,
        title: isAllowed ? null : "Your role does not allow this.",
        "aria-busy": state.isBusy,
        "aria-disabled": isDone,
        onClick: (/** @type {MouseEvent} */ event) =>
          isDone || isRepeat(event) || state.start(() => run(life.signal), onlyReads),
      },
      label,
    ),
    state.error && h("div.refusal", failure(state.error)),
  ];
});
