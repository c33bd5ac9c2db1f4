// The one dialog that can lie over a page. It closes when another page opens.

import { route } from "../lib/routes.js";
import { component, h, onMounted, shallowRef, watch } from "../lib/view.js";
import { Action, isRepeat } from "./actions.js";

/**
 * @typedef {object} Contents
 * @property {string} title
 * @property {() => View} draw
 * @property {import("./actions.js").ActionProps} [confirm] A button that closes the dialog once it has run.
 */

const current = shallowRef(/** @type {(Contents & {id: number}) | null} */ (null));
let opened = 0;

/** @type {(title: string, draw: Contents["draw"], confirm?: Contents["confirm"]) => void} */
export function openDialog(title, draw, confirm) {
  current.value = { title, draw, confirm, id: ++opened };
}

export function closeDialog() {
  current.value = null;
}

watch(() => route.visit, closeDialog);

const Dialog = component((/** @type {Contents & {id: number}} */ { title, draw, confirm, id }) => {
  const element = shallowRef(/** @type {HTMLDialogElement | null} */ (null));
  onMounted(() => element.value?.showModal());
  // The browser's own way to close gives the focus back to the button that opened it.
  const close = () => element.value?.close();
  async function run(/** @type {AbortSignal} */ signal) {
    await confirm?.run(signal);
    close();
  }
  return () =>
    h(
      "dialog.card",
      { ref: element, "aria-label": title, onClose: () => id === opened && closeDialog() },
      h("h2", { tabindex: -1, autofocus: true }, title),
      draw(),
      h(
        "div.action",
        confirm && Action({ kind: "primary", ...confirm, run }),
        h(
          "button",
          { type: "button", onClick: (/** @type {MouseEvent} */ event) => isRepeat(event) || close() },
          confirm ? "Cancel" : "Close",
        ),
      ),
    );
});

export const dialog = () => current.value && Dialog(current.value, current.value.id);
