// The Admin API. The token stays in this tab and travels in a header, so no other page can ride on it.

// A sign-in's token is renewed when it has less than this left.
const RENEW_MS = 60_000;
const GATEWAY_STATUSES = [502, 503, 504];

export class ApiError extends Error {
  /** `status` is 0 if no reply came. `lost` means that the control plane itself gave no answer. */
  constructor(message, status, lost) {
    super(message);
    this.status = status;
    this.lost = lost;
  }
}

export const session = {
  /** What was typed into forms, kept for Back. It is never stored, since it may hold secrets. */
  drafts: new Map(),
  onRefused() {},
  get token() {
    return sessionStorage.getItem("token") ?? "";
  },
  /** Takes a token that was typed, or those of a sign-in. */
  start({ accessToken, refreshToken = "", expiresIn = 0 }) {
    sessionStorage.setItem("token", accessToken);
    sessionStorage.setItem("refresh", refreshToken);
    sessionStorage.setItem("expiry", String(expiresIn && Date.now() + 1000 * expiresIn));
  },
  end() {
    const token = sessionStorage.getItem("refresh") || this.token;
    if (Number(sessionStorage.getItem("expiry"))) post("sign-out", { token }).catch(console.warn);
    for (const name of ["token", "refresh", "expiry"]) sessionStorage.removeItem(name);
    this.drafts.clear();
  },
};

export async function ask(path, options = {}) {
  const response = await fetch(path, options).catch((error) => {
    throw error.name === "AbortError" ? error : new ApiError("The control plane does not answer.", 0, true);
  });
  // A proxy in between may answer with a page of its own, and a reply may be cut short.
  const body = await response.json().catch(() => null);
  if (response.ok && body) return body;
  const isLost = !body?.message && (response.ok || GATEWAY_STATUSES.includes(response.status));
  const message = body?.message ?? `The control plane cannot be reached (HTTP ${response.status}).`;
  throw new ApiError(message, response.status, isLost);
}

export function post(path, request, headers = {}, signal = null) {
  const body = JSON.stringify(request);
  return ask(path, {
    method: "POST",
    headers: { "content-type": "application/json", ...headers },
    body,
    signal,
  });
}

let renewal = null;

/** A refresh token works once, so requests share one renewal. */
function renewed() {
  const refreshToken = sessionStorage.getItem("refresh");
  if (refreshToken && Number(sessionStorage.getItem("expiry")) - Date.now() < RENEW_MS) {
    renewal ??= post("sign-in", { refreshToken })
      .then(
        (tokens) => session.token && session.start(tokens),
        (error) => error.status === 400 && sessionStorage.removeItem("refresh"),
      )
      .finally(() => {
        renewal = null;
      });
  }
  return renewal;
}

export async function api(method, request = {}, signal = null) {
  await renewed();
  const { token } = session;
  try {
    return await post(`api/${method}`, request, { authorization: `Bearer ${token}` }, signal);
  } catch (error) {
    if (error.status === 401 && token && token === session.token) session.onRefused();
    throw error;
  }
}
