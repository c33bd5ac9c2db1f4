// The form that tries a call.

import { api, messageOf, session } from "../lib/api.js";
import { pretty } from "../lib/format.js";
import { isOwner, live, mayEdit } from "../lib/live.js";
import { remember, route } from "../lib/routes.js";
import { bound, component, h, ref, shallowRef, ticked } from "../lib/view.js";
import { attempt, isRepeat } from "../parts/actions.js";
import { openDialog } from "../parts/dialog.js";
import { SubjectPicker } from "../parts/pickers.js";
import { failure, labelled } from "../parts/widgets.js";
import { objectFields } from "./fields.js";
import { TrialResult } from "./result.js";

const WITH_KEY = "key";
// The same call again within this time is a slip of the finger.
const REPEAT_MS = 1500;

/** @param {Api.ToolInfo} tool */
const newDraft = (tool) => ({
  fields: objectFields(JSON.parse(tool.definition).inputSchema),
  json: ref(""),
  isJson: ref(false),
});

/**
 * The arguments outlive the page, so that Back finds what was typed.
 * @type {typeof newDraft}
 */
function draftOf(tool) {
  if (!session.drafts.has(tool.definition)) session.drafts.set(tool.definition, newDraft(tool));
  return session.drafts.get(tool.definition);
}

export const TrialForm = component(
  (/** @type {{tool: Api.ToolInfo, subjects: string[]}} */ { tool, subjects }) => {
    const { fields, json, isJson } = draftOf(tool);
    // Only an owner may call as someone else.
    const callers = isOwner() ? subjects : subjects.filter((subject) => subject === live.profile?.subject);
    const caller = ref((isOwner() && route.query.as) || (callers[0] ?? WITH_KEY));
    const [key, consent] = [ref(""), ref(false)];
    const result = shallowRef(/** @type {Api.TrialResult | null} */ (null));
    const state = attempt();
    let last = { request: "", time: 0 };

    function chooseCaller(/** @type {string} */ chosen) {
      caller.value = chosen;
      if (chosen !== WITH_KEY) remember({ as: chosen });
    }

    /** The box shows the editor that is in use, so it stays as it is until the switch has happened. */
    function switchEditor(/** @type {ControlEvent} */ event) {
      try {
        const fromFields = pretty(fields.json() || "{}");
        if (!isJson.value) [json.value, isJson.value] = [fromFields, true];
        else if (json.value === fromFields) isJson.value = false;
        else askToDiscard(() => Object.assign(isJson, { value: false }));
      } catch (error) {
        state.error = messageOf(error);
      }
      event.target.checked = isJson.value;
    }

    async function send() {
      const who = caller.value === WITH_KEY ? { key: key.value } : { subject: caller.value };
      const request = { tool: tool.name, arguments: isJson.value ? json.value : fields.json(), ...who };
      const now = { request: JSON.stringify(request), time: performance.now() };
      if (now.request === last.request && now.time - last.time < REPEAT_MS) {
        throw new Error("This very call went out a moment ago, so it was not sent again.");
      }
      [last, consent.value, result.value] = [now, false, null];
      result.value = await api("TryCall", request);
    }

    const handlers = {
      onSubmit(/** @type {Event} */ event) {
        event.preventDefault();
        if (mayEdit(tool.backend)) state.start(send);
      },
      onKeydown(/** @type {KeyboardEvent & {currentTarget: HTMLFormElement, target: Element}} */ event) {
        if (event.key !== "Enter") return;
        const isSend = event.ctrlKey || event.metaKey;
        // The browser would send a half-written call from a one-line field, and again while Enter is held on Call.
        const wouldSend =
          event.target.matches("input:not([type=file])") || (event.repeat && event.target.matches("button"));
        if (isSend || wouldSend) event.preventDefault();
        if (isSend && !event.repeat) event.currentTarget.requestSubmit();
      },
    };
    const onClick = (/** @type {MouseEvent} */ event) => isRepeat(event) && event.preventDefault();

    return () => {
      const isAllowed = mayEdit(tool.backend);
      const picker = SubjectPicker({
        label: "Call as",
        value: caller.value,
        subjects: callers,
        extra: [[WITH_KEY, "the holder of a key…"]],
        isClosed: !isOwner(),
        onChange: chooseCaller,
      });
      const keyInput = h("input", { type: "password", autocomplete: "off", required: true, ...bound(key) });
      const consentBox = h("input", { required: true, ...ticked(consent) });
      return h(
        "form.card",
        handlers,
        h("header", h("h2", "Try a call"), isAllowed && picker),
        isAllowed && caller.value === WITH_KEY && labelled("API key or JWT", keyInput),
        isJson.value
          ? h("textarea.mono", {
              "aria-label": "Arguments as JSON",
              rows: 10,
              spellcheck: "false",
              ...bound(json),
            })
          : fields.draw(),
        isAllowed &&
          tool.destructive &&
          h("label.callout.warn", consentBox, " I know that this may destroy data."),
        h(
          "div.action",
          h("button.primary", { disabled: !isAllowed, "aria-busy": state.isBusy, onClick }, "Call"),
          h(
            "span.muted.grow",
            isAllowed ? "It really runs on the backend." : "It takes an editor of this backend.",
          ),
          h(
            "label",
            h("input", { type: "checkbox", checked: isJson.value, onChange: switchEditor }),
            " Edit as JSON",
          ),
        ),
        h(
          "div.stack.outcome",
          { "aria-live": "polite" },
          state.isBusy && h("p.muted", "Calling…"),
          failure(state.error),
          result.value && TrialResult(result.value),
        ),
      );
    };
  },
);

/** @param {() => unknown} run */
function askToDiscard(run) {
  const draw = () => h("p", "It does not hold your edits to the JSON.");
  openDialog("Go back to the form?", draw, { label: "Discard the edits", kind: "danger", run });
}
