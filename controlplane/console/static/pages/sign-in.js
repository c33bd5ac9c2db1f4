// Signing in and out, with a token, a key or the company's provider.

import { answerTo } from "../lib/answers.js";
import { isLost, messageOf, session, statusOf } from "../lib/api.js";
import { forget, live, load } from "../lib/live.js";
import { authorizeUrl, leaveForProvider, returnFromProvider } from "../lib/sign-in.js";
import { bound, component, focusSoon, h, ref, shallowReactive } from "../lib/view.js";
import { closeDialog } from "../parts/dialog.js";
import { brand, failure, labelled } from "../parts/widgets.js";

const RETRY_MS = 2000;

const door = shallowReactive({
  /** The tab may still hold a sign-in, so there is no form yet. */
  isResuming: true,
  fault: "",
});

export function signOut(reason = "") {
  session.end();
  forget();
  closeDialog();
  Object.assign(door, { isResuming: false, fault: reason });
}

session.onRefused = () => {
  if (live.profile) signOut("Your token or sign-in is no longer valid.");
};

/** Carries on with the tab's sign-in. A control plane that is restarting is no reason to sign out. */
export async function resume() {
  try {
    await returnFromProvider();
    await (session.token ? load() : signOut());
  } catch (error) {
    if (!(isLost(error) && session.token)) return signOut(messageOf(error));
    door.fault = messageOf(error);
    setTimeout(resume, RETRY_MS);
  }
}

/** @param {string} accessToken */
async function signInWith(accessToken) {
  const refused = "That is not the admin token, a read-only token or a user's key.";
  if (!/^[ -~]+$/.test(accessToken)) return signOut(refused);
  session.start({ accessToken });
  await load().catch((error) => signOut([401, 403].includes(statusOf(error)) ? refused : messageOf(error)));
}

const SignInForm = component(() => {
  const token = ref("");
  const company = answerTo(authorizeUrl);
  const leave = () => leaveForProvider(company.value ?? "").catch((error) => signOut(messageOf(error)));
  function onSubmit(/** @type {Event} */ event) {
    event.preventDefault();
    signInWith(token.value.trim());
  }
  document.title = "Sign in · toolway";
  focusSoon(document, "input");
  const input = { type: "password", required: true, autocomplete: "current-password" };
  return () =>
    h(
      "form.card.sign-in",
      { onSubmit },
      h("h1", brand()),
      company.value &&
        h("button.primary", { type: "button", onClick: leave }, "Continue with your company account"),
      labelled("Admin token or your key", h("input", { ...input, ...bound(token) })),
      h(company.value ? "button" : "button.primary", "Sign in"),
      failure(door.fault),
      h(
        "p.muted",
        "On the gateway's machine, ",
        h("code", "toolway admin-token"),
        " prints the admin token.",
      ),
    );
});

export const signInPage = () => h("main", door.isResuming ? failure(door.fault) : SignInForm({}));
