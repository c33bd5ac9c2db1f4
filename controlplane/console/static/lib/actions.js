// Controls that change something. Each acts once, and only on what its user had before their eyes.

import { fill, h } from "./dom.js";
import { watch } from "./live.js";
import { failure } from "./widgets.js";

/** The second click of a double click. It may land on a button that has only just appeared. */
const isRepeat = (event) => event.detail > 1;

/** A button that shows a refusal beside itself. It is never `disabled` once in use, which would drop the focus. */
export function action(label, run, { kind = "", allowed = true } = {}) {
  const outcome = h("div.outcome");
  const button = h(`button.${kind}`, { type: "button", disabled: !allowed }, label);
  if (!allowed) button.title = "Your role does not allow this.";
  button.onclick = async (event) => {
    if (button.ariaBusy || button.ariaDisabled || isRepeat(event)) return;
    button.ariaBusy = "true";
    fill(outcome);
    await run().catch((error) => fill(outcome, failure(explained(error))));
    button.ariaBusy = null;
  };
  return h("div.action", button, outcome);
}

export function explained(error) {
  return error.lost
    ? `${error.message} The request may have run. Check before you repeat it.`
    : error.message;
}

/** Shows `content` over the page. With `confirm`, a button runs `confirm.run` and then closes it. */
export function dialog(title, content, confirm = null) {
  const closed = new AbortController();
  const box = h("dialog.card", { "aria-label": title });
  const close = () => box.close();
  box.onclose = () => {
    closed.abort();
    box.remove();
  };
  addEventListener("hashchange", close, { signal: closed.signal });
  const buttons = h(
    "div.action",
    confirm && action(confirm.label, () => confirm.run().then(close), { kind: "primary", ...confirm }),
    h("button", { type: "button", onclick: close }, confirm ? "Cancel" : "Close"),
  );
  document.body.append(fill(box, h("h2", { tabindex: -1, autofocus: true }, title), content, buttons));
  box.showModal();
}

/**
 * A list of things that wait for a decision. `waiting()` gives those of now by their keys, and `draw(item,
 * settle)` the card of one. A card never moves or changes while the page is open: a new one goes at the end,
 * and one that no longer waits says so in its `.verdict`. So no click can land on something unread.
 */
export function queue(signal, { waiting, draw, none, gone }) {
  const [list, state] = [h("div.stack"), h("div.outcome")];
  const cards = new Map();
  let isLoading = false;

  function settle(card, verdict) {
    card.classList.add("settled");
    for (const button of card.querySelectorAll(".action button")) button.ariaDisabled = "true";
    fill(card.querySelector(".verdict"), verdict);
  }

  async function renew() {
    const items = await waiting();
    for (const [key, card] of cards) {
      if (!items.has(key) && !card.matches(".settled")) settle(card, gone);
    }
    for (const [key, item] of items) {
      if (cards.has(key) && !cards.get(key).matches(".outdated")) continue;
      const card = await draw(item, (verdict) => settle(card, verdict));
      if (!card) continue;
      cards.set(key, card);
      list.append(card);
    }
    for (const [key, card] of cards) card.classList.toggle("outdated", !items.has(key));
    fill(state, !cards.size && none);
  }

  watch(signal, async ({ fault }) => {
    if (isLoading || fault) return;
    isLoading = true;
    await renew().catch((error) => fill(state, failure(error.message)));
    isLoading = false;
  });
  return [list, state];
}

export const verdictLine = () => h("p.verdict", { role: "status" });
