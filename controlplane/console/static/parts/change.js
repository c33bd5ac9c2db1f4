// The card of one change that a backend made to its definitions.

import { api } from "../lib/api.js";
import { count, local } from "../lib/format.js";
import { mayEdit, poll } from "../lib/live.js";
import { component, h, shallowReactive } from "../lib/view.js";
import { Action } from "./actions.js";
import { verdictLine } from "./queue.js";
import { backendLink, chip } from "./widgets.js";

// In a longer change, a diff is drawn when it is opened.
const DIFFS_OPEN = 30;
/** @type {Record<string, string>} */
const KIND_TONES = { added: "ok", removed: "bad", changed: "warn" };
/** @type {Record<string, string>} */
const LINE_KINDS = { "+": "added", "-": "removed", "@": "place" };

/**
 * @typedef {object} ChangeProps
 * @property {string} backend
 * @property {Api.CatalogChange} change
 * @property {string} [verdict]
 * @property {(verdict: string) => void} [settle] With it, the card offers a decision.
 */

export const ChangeCard = component((/** @type {ChangeProps} */ first) => {
  const { backend, settle } = first;
  const { id, time, definitions } = first.change;
  const startsOpen = Boolean(settle) && definitions.length <= DIFFS_OPEN;
  const diffs = definitions.map((each) =>
    shallowReactive({ ...each, isOpen: startsOpen, wasOpen: startsOpen }),
  );

  /** @type {(diff: (typeof diffs)[number], isOpen: boolean) => void} */
  function fold(diff, isOpen) {
    diff.isOpen = isOpen;
    diff.wasOpen ||= isOpen;
  }

  function openAll() {
    for (const diff of diffs) fold(diff, true);
  }

  /**
   * The request names the change by its id, so no later one is taken.
   * @type {(method: "AcceptChange" | "RejectChange", verdict: string) => Promise<void>}
   */
  async function decide(method, verdict) {
    await api(method, { name: backend, id });
    settle?.(verdict);
    await poll();
  }

  async function accept() {
    if (diffs.some((diff) => !diff.wasOpen)) throw new Error("Open every definition first.");
    await decide("AcceptChange", `Accepted. Agents now get these definitions of ${backend}.`);
  }

  const reject = () => decide("RejectChange", "Rejected. Agents keep the old definitions.");

  /** @param {(typeof diffs)[number]} diff */
  const drawDiff = (diff) =>
    h(
      "details",
      {
        open: diff.isOpen,
        onToggle: (/** @type {ToggleEvent} */ event) => fold(diff, event.newState === "open"),
      },
      h("summary", chip(diff.kind, KIND_TONES[diff.kind]), " ", h("span.mono", diff.name)),
      diff.wasOpen && lines(diff.diff),
    );

  return ({ change: { pending, rejected }, verdict = "" }) => {
    const state = { isAllowed: mayEdit(backend), isDone: Boolean(verdict) };
    return h(
      `section.card.change${verdict && ".settled"}`,
      h(
        "header",
        h(
          "h2",
          backendLink(backend),
          ` changed ${count(diffs.length, "definition")} `,
          h("span.muted", local(time)),
        ),
        !pending && chip("accepted"),
        rejected && chip("rejected", "bad"),
        !startsOpen && h("button", { onClick: openAll }, "Open all"),
      ),
      diffs.map(drawDiff),
      settle && [
        h(
          "div.action",
          Action({ label: "Accept", run: accept, kind: "primary", ...state }),
          !rejected && Action({ label: "Reject", run: reject, ...state }),
        ),
        verdictLine(verdict),
      ],
    );
  };
});

/** @param {string} text A unified diff. */
const lines = (text) =>
  h(
    "pre.diff.whole",
    text
      .trimEnd()
      .split("\n")
      .map((line) => h(`span.${LINE_KINDS[line[0]] ?? "kept"}`, `${line}\n`)),
  );
