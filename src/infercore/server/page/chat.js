// The chat view: which conversation is open, and what the user does with it.

import { fill } from "./answering.js";
import { byId, el, update } from "./dom.js";
import { copy, drawGrowth, drawMessages, scrollToEnd } from "./messages.js";
import * as store from "./store.js";

const SAVE_EVERY_MS = 1000;
const prompt = byId("prompt");
const live = new Map(); // by a chat's id, its answer in the making. It goes on while another chat is open.
let chat;

function open(id) {
  chat = live.get(id)?.chat ?? store.savedChats().find((each) => each.id === id) ?? store.newChat();
  store.remember("open", chat.id);
  byId("show-chats").setAttribute("aria-expanded", false);
  byId("messages").replaceChildren();
  draw();
  scrollToEnd();
}

function draw() {
  drawMessages(chat.messages, live.get(chat.id)?.answer);
  update(byId("send"), live.has(chat.id) ? "Stop" : "Send");
  update(byId("chats"), store.savedChats().map(entry));
}

function entry({ id, messages }) {
  const title = messages[0].content.trim().slice(0, 80);
  const button = (attributes, text) => el("button", { type: "button", "data-id": id, ...attributes }, text);
  return el(
    "li",
    {},
    button({ class: "quiet title", "data-action": "open", "aria-current": id === chat.id }, title),
    button({ class: "quiet", "data-action": "delete", "aria-label": `Delete: ${title}` }, "×"),
  );
}

/** Answers `history`. If nothing comes of it, `replaced`, the answer that it was to improve on, is put back. */
async function ask(history, replaced) {
  const own = chat;
  const answer = { role: "assistant", content: "" };
  const work = { chat: own, answer, stopper: new AbortController(), isDeleted: false };
  const save = () => work.isDeleted || store.saveChat(own);
  let frame, savedAt = performance.now();
  const grown = () => {
    frame ??= requestAnimationFrame(() => {
      frame = null;
      if (chat === own) drawGrowth(answer);
    });
    if (performance.now() - savedAt > SAVE_EVERY_MS) {
      savedAt = performance.now();
      save();
    }
  };
  Object.assign(own, { messages: [...history, answer], updated: Date.now() });
  live.set(own.id, work);
  if (!replaced) save();
  draw();
  scrollToEnd();
  await fill(answer, history, work.stopper.signal, grown);
  cancelAnimationFrame(frame);
  live.delete(own.id);
  if (replaced?.content && !answer.content) Object.assign(answer, replaced, { error: answer.error });
  save();
  draw();
  update(byId("spoken"), answer.error ?? answer.content);
}

function send() {
  if (live.has(chat.id) || !prompt.value.trim()) return;
  ask([...chat.messages, { role: "user", content: prompt.value }]);
  prompt.value = "";
  fitPrompt();
}

function fitPrompt() {
  prompt.style.height = "auto";
  prompt.style.height = `${prompt.scrollHeight + 2}px`;
}

const stop = (id) => live.get(id)?.stopper.abort();

const actions = {
  open: (button) => {
    open(button.dataset.id);
    prompt.focus();
  },
  delete: ({ dataset: { id } }) => {
    if (!confirm("Delete this chat?")) return;
    if (live.has(id)) live.get(id).isDeleted = true;
    stop(id);
    store.deleteChat(id);
    if (id === chat.id) open(null);
    else draw();
    prompt.focus();
  },
  retry: () => {
    ask(chat.messages.slice(0, -1), chat.messages.at(-1));
    prompt.focus();
  },
  copy: (button) => copy(button, chat.messages[button.closest("article").dataset.index].content),
  "copy-code": (button) => copy(button, button.closest(".code").querySelector("code").textContent),
};

byId("chat-view").addEventListener("click", ({ target }) => actions[target.dataset.action]?.(target));
byId("new-chat").addEventListener("click", actions.open.bind(null, byId("new-chat")));
byId("show-chats").addEventListener("click", ({ target }) => {
  target.setAttribute("aria-expanded", target.getAttribute("aria-expanded") !== "true");
});
byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  if (live.has(chat.id)) stop(chat.id);
  else send();
});
prompt.addEventListener("input", fitPrompt);
prompt.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
});
addEventListener("keydown", ({ key }) => {
  if (key === "Escape" && !document.querySelector("dialog[open]")) stop(chat.id);
});
addEventListener("storage", () => {
  // Another tab has changed something, perhaps this very chat.
  if (!live.has(chat.id)) chat = store.savedChats().find((each) => each.id === chat.id) ?? chat;
  draw();
});

open(store.recall("open"));
