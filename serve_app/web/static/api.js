// The server's routes. Paths are relative, so that the page works under a proxy's prefix.

import { stored } from "./storage.js";

const GET_TIMEOUT_MS = 8000;

/** `status` is the reply's, or 0 if the connection failed or the error came within a stream. */
export class ApiError extends Error {
  constructor(message, { status = 0, code = null, retryAfter = null } = {}) {
    super(message);
    Object.assign(this, { status, code, retryAfter });
  }
}

export const savedKey = () => stored("key", "");

export async function get(path) {
  const reply = await request(path, { signal: AbortSignal.timeout(GET_TIMEOUT_MS) });
  return reply.json().catch(noAnswer);
}

export const remove = (path) => request(path, { method: "DELETE" });

/** Yields the data of each event. Aborting `signal` hangs up. */
export async function* events(method, path, body, signal) {
  const headers = { "Content-Type": "application/json", Accept: "text/event-stream" };
  const reply = await request(path, { method, body: JSON.stringify(body), signal }, headers);
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new ApiError("The connection closed before the answer was complete.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new ApiError(event.error.message, { code: event.error.code });
      yield event;
    }
  }
}

async function request(path, options, headers = {}) {
  const key = savedKey();
  if (key) headers.Authorization = `Bearer ${key}`;
  const reply = await fetch(path, { ...options, headers }).catch(noAnswer);
  if (reply.ok) return reply;
  const { status } = reply;
  if (status === 401) {
    throw new ApiError(key ? "The server refused this API key." : "This server needs an API key.", { status });
  }
  const error = (await reply.json().catch(() => null))?.error;
  const details = { status, code: error?.code, retryAfter: Number(reply.headers.get("Retry-After")) };
  throw new ApiError(error?.message ?? `The server answered ${status}.`, details);
}

function noAnswer() {
  throw new ApiError("The server does not answer.");
}
