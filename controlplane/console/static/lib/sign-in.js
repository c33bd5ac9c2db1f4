// Signing in at the company's provider. The console is a public OAuth client of the gateway, with PKCE.

import { ask, post, session } from "./api.js";
import { follow } from "./routes.js";

const CALLBACK = "signed-in";

/** @param {Uint8Array} bytes */
const base64url = (bytes) =>
  btoa(String.fromCharCode(...bytes))
    .replaceAll("+", "-")
    .replaceAll("/", "_")
    .replaceAll("=", "");

export const randomKey = () => base64url(crypto.getRandomValues(new Uint8Array(32)));

/** Where a sign-in starts, or "" if no issuer has a `login`. */
export const authorizeUrl = async () => (await ask("sign-in")).authorizeUrl;

/** @param {string} url */
export async function leaveForProvider(url) {
  const [state, verifier] = [randomKey(), randomKey()];
  const digest = await crypto.subtle.digest("SHA-256", new TextEncoder().encode(verifier));
  sessionStorage.setItem("leaving", JSON.stringify({ state, verifier, page: location.hash }));
  const query = new URLSearchParams({
    client_id: "toolway-console",
    response_type: "code",
    redirect_uri: new URL(CALLBACK, location.href).href,
    code_challenge: base64url(new Uint8Array(digest)),
    code_challenge_method: "S256",
    state,
  });
  location.assign(`${url}?${query}`);
}

/** If the provider has just sent the browser back, spends its code and returns to the page that was open. */
export async function returnFromProvider() {
  if (!location.pathname.endsWith(`/${CALLBACK}`)) return;
  const answer = new URLSearchParams(location.search);
  const redirectUri = new URL(CALLBACK, location.href).href;
  const { state, verifier, page = "" } = JSON.parse(sessionStorage.getItem("leaving") ?? "{}");
  sessionStorage.removeItem("leaving");
  history.replaceState(null, "", `./${page}`);
  follow();
  if (!state || answer.get("state") !== state)
    throw new Error("This tab did not start that sign-in. Try again.");
  const code = answer.get("code");
  if (!code) throw new Error(answer.get("error_description") ?? "The sign-in was refused or cancelled.");
  session.start(await post("sign-in", { code, codeVerifier: verifier, redirectUri }));
}
