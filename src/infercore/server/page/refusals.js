// Says why the server did not take a message, with a button for each way on.

import { explain } from "./api.js";
import { fitsAlone } from "./context.js";
import { button, el } from "./dom.js";
import { savedSettings } from "./store.js";

/** Returns a notice: its `text`, and its `offers` as labels by action. */
export async function noticeOf(error, history, model) {
  const settings = { settings: "Open the settings" };
  if (error.code !== "context_length_exceeded" || !model) {
    return { text: explain(error), offers: error.param in savedSettings().sampling ? settings : {} };
  }
  const room = `The model's context holds ${model.context_length.toLocaleString()} tokens.`;
  if (await fitsAlone(history.at(-1), model).catch(() => true)) {
    const offers = { "leave-out": "Leave out the oldest messages", "move-on": "Start a new chat" };
    return { text: `This chat is full. ${room}`, offers };
  }
  if (!savedSettings().system.trim()) return { text: `This message is too long, even for a new chat. ${room}` };
  return { text: `This message and the system prompt are too long together. ${room}`, offers: settings };
}

export function drawnNotice({ text, offers = {} }) {
  return [el("p", {}, text), Object.entries(offers).map(([action, label]) => button(action, label, { class: "" }))];
}
