// Calls the operator API as the signed-in person.
import { t } from "./words.js";

export const session = { me: null };

export class Failure extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export function may(...roles) {
  return session.me.roles.some((role) => role === "administrator" || roles.includes(role));
}

export function search(query = {}) {
  const given = Object.entries(query).filter(([, value]) => value != null && value !== "");
  return given.length ? `?${new URLSearchParams(given)}` : "";
}

// A template tag: path`/v1/nodes/${name}` encodes the name.
export function path(parts, ...names) {
  return String.raw(parts, ...names.map(encodeURIComponent));
}

async function call(method, address, body) {
  const headers = { "x-hawser-console": "1", "content-type": "application/json" };
  const response = await fetch(`..${address}`, { method, headers, body, signal: AbortSignal.timeout(60_000) }).catch(() => {
    throw new Failure(0, t("The shore does not answer. Sync does not depend on this console."));
  });
  if (response.ok) return response.status === 204 ? null : response.json();
  if (response.status === 401 && session.me) {
    session.me = null;
    dispatchEvent(new Event("hashchange"));
  }
  // A proxy's error page is not JSON.
  const { error = `HTTP ${response.status}` } = await response.json().catch(() => ({}));
  throw new Failure(response.status, error);
}

export const get = (address, query) => call("GET", address + search(query));
export const post = (address, body = {}) => call("POST", address, JSON.stringify(body));
