// The Admin API. The token stays in this tab and travels in a header, so no other page can ride on it.

// A sign-in's token is renewed when it has less than this left.
const RENEW_MS = 60_000;
const GATEWAY_STATUSES = [502, 503, 504];

/**
 * @template T
 * @typedef {T extends object ? {[Key in keyof T]?: Request<T[Key]>} : T} Request
 */

class ApiError extends Error {
  /**
   * @param {string} message
   * @param {number} status It is 0 if no reply came.
   * @param {boolean} isLost The control plane itself gave no answer.
   */
  constructor(message, status, isLost) {
    super(message);
    this.status = status;
    this.isLost = isLost;
  }
}

/** @param {unknown} error */
export const isLost = (error) => error instanceof ApiError && error.isLost;
/** @param {unknown} error */
export const statusOf = (error) => (error instanceof ApiError ? error.status : 0);
/** @param {unknown} error */
export const messageOf = (error) => (error instanceof Error ? error.message : String(error));

export const session = {
  /** What was typed into forms, kept for Back. It is never stored, since it may hold secrets. */
  drafts: new Map(),
  onRefused() {},
  get token() {
    return sessionStorage.getItem("token") ?? "";
  },
  /** @param {{accessToken: string, refreshToken?: string, expiresIn?: number}} tokens */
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

/** @type {(path: string, options?: RequestInit) => Promise<Json>} */
export async function ask(path, options) {
  const response = await fetch(path, options).catch((error) => {
    throw error.name === "AbortError" ? error : new ApiError("The control plane does not answer.", 0, true);
  });
  // A proxy in between may answer with a page of its own, and a reply may be cut short.
  const body = await response.json().catch(() => null);
  if (response.ok && body) return body;
  const isLost = !body?.message && (response.ok || GATEWAY_STATUSES.includes(response.status));
  const message = body?.message ?? `The control plane does not answer (HTTP ${response.status}).`;
  throw new ApiError(message, response.status, isLost);
}

/** @type {(path: string, request: object, headers?: object, signal?: AbortSignal) => Promise<Json>} */
export function post(path, request, headers, signal) {
  return ask(path, {
    method: "POST",
    headers: { "content-type": "application/json", ...headers },
    body: JSON.stringify(request),
    signal,
  });
}

/** @type {Promise<unknown> | null} */
let renewal = null;

/** A refresh token works once, so requests share one renewal. */
function renewed() {
  const refreshToken = sessionStorage.getItem("refresh");
  if (refreshToken && Number(sessionStorage.getItem("expiry")) - Date.now() < RENEW_MS) {
    renewal ??= post("sign-in", { refreshToken })
      .then(
        (tokens) => session.token && session.start(tokens),
        (error) => statusOf(error) === 400 && sessionStorage.removeItem("refresh"),
      )
      .finally(() => {
        renewal = null;
      });
  }
  return renewal;
}

/** @type {(path: string, request: object, signal?: AbortSignal) => Promise<Json>} */
async function call(path, request, signal) {
  await renewed();
  const { token } = session;
  try {
    return await post(`api/${path}`, request, { authorization: `Bearer ${token}` }, signal);
  } catch (error) {
    if (statusOf(error) === 401 && token && token === session.token) session.onRefused();
    throw error;
  }
}

/**
 * @template {keyof Api.Methods} Method
 * @param {Method} method
 * @param {Request<Api.Methods[Method][0]>} request
 * @param {AbortSignal} [signal]
 * @returns {Promise<Api.Methods[Method][1]>}
 */
export const api = (method, request, signal) => call(method, request, signal);

/**
 * Calls a method about resources. The reply has the keys of the config file, without those that are not set.
 * @type {typeof call}
 */
export const asInFile = (method, request, signal) => call(`${method}?form=file`, request, signal);
