// The answers that are being written, by this tab or by another.
//
// The tab that gets an answer stores it as it grows, with a `heartbeat`. To the others it is live while that is fresh.

import { fill } from "./answering.js";
import * as store from "./store.js";

const SAVE_EVERY_MS = 500;
export const HEARTBEAT_LASTS_MS = 5000;

const works = new Map(); // by a chat's id. An answer goes on while another chat is open.
const stops = new BroadcastChannel("infercore.stop");

export const liveChat = (id) => works.get(id)?.chat;
export const tokensSoFar = (id) => works.get(id)?.chunks ?? 0;
export const isLive = ({ id, messages }) => works.has(id) || Date.now() - messages.at(-1)?.heartbeat < HEARTBEAT_LASTS_MS;

/** An answer that has not begun. It stays so if the page is closed. */
export const emptyAnswer = () => ({ role: "assistant", content: "", remark: "Interrupted" });

/**
 * Writes the chat's last message, and calls `grown` at most once a frame. Returns the error if the server refuses.
 * The caller stores the result, unless the chat `isDeleted` by then.
 */
export async function write(chat, model, grown) {
  const answer = chat.messages.at(-1);
  const work = { chat, answer, chunks: 0, stopper: new AbortController() };
  let frame;
  const beat = () => {
    if (chat.isDeleted || Date.now() - answer.heartbeat < SAVE_EVERY_MS) return;
    answer.heartbeat = Date.now();
    store.saveChat(chat);
  };
  const changed = () => {
    work.chunks++;
    beat(); // a hidden tab's timers may run only once a minute
    frame ??= requestAnimationFrame(() => {
      frame = null;
      grown();
    });
  };
  works.set(chat.id, work);
  beat();
  const timer = setInterval(beat, SAVE_EVERY_MS);
  const refusal = await fill(answer, chat.messages.slice(0, -1), model, work.stopper.signal, changed).catch((it) => it);
  clearInterval(timer);
  cancelAnimationFrame(frame);
  delete answer.heartbeat;
  works.delete(chat.id);
  return refusal;
}

export function stop(id) {
  if (works.has(id)) works.get(id).stopper.abort("Stopped");
  else stops.postMessage(id);
}

/** Another tab has written a chat that is being answered here. This one takes a new id, so that both are kept. */
export function fork(chat) {
  const work = works.get(chat.id);
  works.delete(chat.id);
  chat.id = store.newChat().id;
  works.set(chat.id, work);
}

stops.addEventListener("message", ({ data: id }) => works.has(id) && stop(id));
addEventListener("pagehide", () => {
  for (const { chat, answer, stopper } of works.values()) {
    stopper.abort(answer.remark);
    delete answer.heartbeat;
    if (!chat.isDeleted) store.saveChat(chat);
  }
});
