// The server's API. Every URL is relative, so the page works under any path prefix.

import { currentKey, replaceKey } from "./key.js";

const PATIENCE_MS = 5000;

/** An error from the server. It has a `code` if the body gave one, and a `status` unless a stream had begun. */
class Refusal extends Error {
  constructor(detail, status) {
    super(detail?.message ?? `The server answered ${status}.`);
    this.code = detail?.code;
    this.status = status;
  }
}

export async function get(path) {
  const response = await call(path, () => ({ signal: AbortSignal.timeout(PATIENCE_MS) }));
  return response.json();
}

/** Yields the chunks of a chat completion. Throws if the stream fails or is cut short. */
export async function* streamChat(request, signal) {
  const body = JSON.stringify({ ...request, stream: true });
  const response = await call("v1/chat/completions", () => ({ method: "POST", body, signal }));
  for await (const line of linesOf(response)) {
    if (!line.startsWith("data:")) continue;
    const data = line.slice("data:".length).trim();
    if (data === "[DONE]") return;
    const chunk = JSON.parse(data);
    if (chunk.error) throw new Refusal(chunk.error);
    yield chunk;
  }
  throw new Error("The connection ended before the answer did.");
}

/**
 * Fetches a path, and asks the user for a key for as long as the server wants one.
 * `options` is called for each try, since a time limit must not run while the user types a key.
 */
async function call(path, options) {
  for (;;) {
    const key = currentKey();
    const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
    const response = await fetch(path, { ...options(), headers, cache: "no-store" }).catch(() => {
      throw new Error("The server does not answer.");
    });
    if (response.ok) return response;
    const refusal = await response.json().catch(() => null);
    if (response.status !== 401) throw new Refusal(refusal?.error, response.status);
    await replaceKey(key);
  }
}

/** Yields the lines of a response's body, until the connection closes or fails. */
async function* linesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    yield* lines;
  }
}
