// The Admin API. The token stays in this tab and travels in a header, so no other page can ride on it.

export const session = {
  get token() {
    return sessionStorage.getItem("token") ?? "";
  },
  set token(value) {
    sessionStorage.setItem("token", value);
  },
  onRefused() {},
};

export async function api(method, request = {}, signal = null, token = session.token) {
  let response;
  try {
    response = await fetch(`api/${method}`, {
      method: "POST",
      headers: { authorization: `Bearer ${token}`, "content-type": "application/json" },
      body: JSON.stringify(request),
      signal,
    });
  } catch (error) {
    throw error.name === "AbortError" ? error : new Error("The control plane does not answer.");
  }
  if (response.ok) return response.json();
  if (response.status === 401 && token === session.token) session.onRefused();
  // A proxy in between may answer with a page of its own.
  const { message } = await response.json().catch(() => ({}));
  const error = new Error(message ?? `The control plane cannot be reached (HTTP ${response.status}).`);
  throw Object.assign(error, { status: response.status });
}
