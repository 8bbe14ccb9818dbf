// Calls the server, and asks for its key when it wants one.

import { byId, update } from "./dom.js";
import { recall, remember } from "./store.js";

const PATIENCE_MS = 5000;
let key = recall("key");

export class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export async function fetchCluster() {
  return (await call("cluster", { signal: AbortSignal.timeout(PATIENCE_MS) })).json();
}

/** Yields each chunk of a streamed chat. It throws if the stream fails, or ends before its last event. */
export async function* streamChat(request, signal) {
  const body = JSON.stringify({ ...request, stream: true, stream_options: { include_usage: true } });
  const response = await call("v1/chat/completions", { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
    const lines = (unfinished + piece.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Refusal(event.error.message);
      yield event;
    }
  }
  throw new Error("The stream ended early.");
}

async function call(path, options) {
  const sent = key;
  const headers = { "content-type": "application/json" };
  if (sent) headers.authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(sent))}`;
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  if (response.status === 401 && sent === key) askForKey();
  const reply = await response.json().catch(() => null);
  throw new Refusal(reply?.error?.message ?? `The server answered ${response.status}.`, response.status);
}

function askForKey() {
  if (key) update(byId("key-hint"), "That key was refused. Try again.");
  if (!byId("unlock").open) byId("unlock").showModal();
}

byId("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  key = event.target.elements.key.value.trim();
  remember("key", key);
  event.target.reset();
  byId("unlock").close();
});
