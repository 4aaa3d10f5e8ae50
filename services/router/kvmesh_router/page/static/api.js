// Calls to the router. Paths are relative, so that a proxy may put a prefix before them.

import { inTab, onDevice } from "./saved.js";

export let currentKey = inTab.read("key") ?? onDevice.read("key") ?? "";

export function setKey(key, remember) {
  currentKey = key;
  inTab.remove("key");
  onDevice.remove("key");
  if (key) (remember ? onDevice : inTab).write("key", key);
}

export class ApiError extends Error {
  /** `status` is 0 if kvmesh did not answer. */
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }
}

async function call(path, { key = currentKey, ...options }) {
  // Not Authorization, which a proxy may use for a login of its own.
  const headers = { "content-type": "application/json", ...(key && { "x-api-key": key }) };
  const response = await fetch(path, { headers, cache: "no-store", ...options }).catch(() => {
    throw new ApiError("kvmesh cannot be reached");
  });
  if (response.ok) return response;
  const message = (await response.json().catch(() => null))?.error?.message;
  if (message) throw new ApiError(message, response.status);
  throw new ApiError(`kvmesh cannot be reached: a proxy answered with status ${response.status}`);
}

export const get = async (path, { key, seconds = 8 } = {}) =>
  (await call(path, { key, signal: AbortSignal.timeout(1000 * seconds) })).json();

export const post = (path, body, signal) => call(path, { method: "POST", body: JSON.stringify(body), signal });

/** The objects of a stream of server-sent events, each of which is one line. */
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (unfinished + read.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines) if (/^data: ?\{/.test(line)) yield JSON.parse(line.slice("data:".length));
  }
}
