// Calls the server, and asks for its key when it wants one.

import { byId, update } from "./dom.js";
import { recall, remember } from "./store.js";

const PATIENCE_MS = 5000;
let key = recall("key");

/** The server's own error, with its `status`, `code` and `param`. One that ends a stream has no status. */
export class Refusal extends Error {
  constructor({ message, code, param }, status) {
    super(message);
    Object.assign(this, { code, param, status });
  }
}

export const explain = (error) => (error instanceof Refusal ? error.message : "The server does not answer.");
export const fetchCluster = () => get("cluster");
export const fetchModels = () => get("v1/models");
export const renderMarkdown = async (text) => (await post("page/markdown", { text })).json();

export async function countTokens(request) {
  return (await (await post("tokenize", request)).json()).count;
}

/** Returns the chunks of a streamed chat, once the server has accepted it. */
export async function streamChat(request, signal) {
  const streamed = { ...request, stream: true, stream_options: { include_usage: true } };
  return chunksOf(await post("v1/chat/completions", streamed, signal));
}

/** It throws if the stream fails, or ends before its last event. */
async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
    const lines = (unfinished + piece.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Refusal(event.error);
      yield event;
    }
  }
  throw new Error("The stream ended early.");
}

const get = async (path, sent) => (await call(path, { signal: AbortSignal.timeout(PATIENCE_MS) }, sent)).json();
const post = (path, body, signal) => call(path, { method: "POST", body: JSON.stringify(body), signal });

async function call(path, options, sent = key) {
  const headers = { "content-type": "application/json" };
  if (sent) headers.authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(sent))}`;
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  if (response.status === 401 && sent === key && !byId("unlock").open) byId("unlock").showModal();
  const reply = await response.json().catch(() => null);
  throw new Refusal(reply?.error ?? { message: `The server answered ${response.status}.` }, response.status);
}

byId("unlock").addEventListener("submit", async (event) => {
  event.preventDefault();
  const field = event.target.elements.key;
  const tried = field.value.trim();
  try {
    await get("cluster", tried);
  } catch (error) {
    update(byId("key-error"), error.status === 401 ? "That key was refused. Try again." : explain(error));
    return field.select();
  }
  remember("key", (key = tried));
  update(byId("key-error"));
  event.target.reset();
  byId("unlock").close();
});
