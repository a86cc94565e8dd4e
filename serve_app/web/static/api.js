// The server's routes. Paths are relative, so that the page works under a proxy's prefix.

const KEY = "tokenray-api-key";

export const savedKey = () => sessionStorage.getItem(KEY) ?? "";
export const saveKey = (key) => sessionStorage.setItem(KEY, key);

export class KeyError extends Error {}

export async function get(path) {
  return (await request(path, { signal: AbortSignal.timeout(15_000) })).json();
}

/** Yields the data of each event. Aborting `signal` hangs up, which ends the answer. */
export async function* events(path, body, signal) {
  const headers = { "Content-Type": "application/json" };
  const reply = await request(path, { method: "POST", body: JSON.stringify(body), signal }, headers);
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection closed before the answer was complete.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}

async function request(path, options, headers = {}) {
  if (savedKey()) headers.Authorization = `Bearer ${savedKey()}`;
  const reply = await fetch(path, { ...options, headers }).catch(() => {
    throw new Error("The server does not answer.");
  });
  if (reply.status === 401) {
    throw new KeyError(savedKey() ? "The server refused this API key." : "This server needs an API key.");
  }
  if (!reply.ok) {
    const body = await reply.json().catch(() => null);
    throw new Error(body?.error?.message ?? `The server answered ${reply.status}.`);
  }
  return reply;
}
