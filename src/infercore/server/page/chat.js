// The chat view: which conversation is open, and what the user does with it.

import { fill } from "./answering.js";
import { byId, el, update } from "./dom.js";
import { copy, drawGrowth, drawMessages, scrollToEnd } from "./messages.js";
import * as store from "./store.js";

const SAVE_EVERY_MS = 1000;
const prompt = byId("prompt");
const live = new Map(); // by a chat's id, its answer in the making. It goes on while another chat is open.
const isTouch = matchMedia("(pointer: coarse)"); // where the keyboard covers the page, and has no Shift+Enter
let chat;

export function focusPrompt() {
  if (!isTouch.matches) prompt.focus();
}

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

/** Answers `history`. `replaced` is the answer to improve on. It stays stored meanwhile, and is put back on a failure. */
async function ask(history, replaced) {
  const own = chat;
  const answer = { role: "assistant", content: "", remark: "Interrupted" }; // as it stays if the page is closed
  const work = { chat: own, answer, stopper: new AbortController(), isDeleted: false };
  const save = () => work.isDeleted || store.saveChat(own);
  let frame, savedAt = performance.now();
  const grown = () => {
    frame ??= requestAnimationFrame(() => {
      frame = null;
      if (chat === own) drawGrowth(answer);
    });
    if (!replaced?.content && performance.now() - savedAt > SAVE_EVERY_MS) {
      savedAt = performance.now();
      save();
    }
  };
  Object.assign(own, { messages: [...history, answer], updated: Date.now() });
  live.set(own.id, work);
  if (!replaced?.content) save();
  draw();
  scrollToEnd();
  await fill(answer, history, work.stopper.signal, grown);
  cancelAnimationFrame(frame);
  live.delete(own.id);
  if (replaced?.content && (answer.error || !answer.content)) {
    Object.assign(answer, { reasoning: undefined }, replaced, { error: answer.error });
  }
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
const isComposing = (event) => event.isComposing || event.keyCode === 229; // Safari ends a composition first

function forget(id) {
  if (live.has(id)) live.get(id).isDeleted = true;
  stop(id);
  store.deleteChat(id);
  if (id === chat.id) open(null);
  else draw();
}

const actions = {
  open: (button) => {
    open(button.dataset.id);
    focusPrompt();
  },
  delete: ({ dataset: { id } }) => {
    if (!confirm("Delete this chat?")) return;
    forget(id);
    focusPrompt();
  },
  retry: () => {
    ask(chat.messages.slice(0, -1), chat.messages.at(-1));
    focusPrompt();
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
  if (event.key !== "Enter" || event.shiftKey || isComposing(event) || isTouch.matches) return;
  event.preventDefault();
  send();
});
addEventListener("keydown", (event) => {
  const isInChat = !byId("chat-view").hidden && !document.querySelector("dialog[open]");
  if (event.key === "Escape" && isInChat && !isComposing(event)) stop(chat.id);
});
addEventListener("storage", ({ key, newValue }) => {
  // Another tab has changed something. If it has written a chat that is being answered here, both are kept.
  const id = store.chatIdOf(key);
  const work = live.get(id);
  if (newValue === null && id) return forget(id);
  if (work) {
    live.delete(id);
    work.chat.id = store.newChat().id;
    live.set(work.chat.id, work);
    store.remember("open", chat.id);
  } else if (id === chat.id) {
    chat = store.savedChats().find((each) => each.id === id) ?? chat;
  }
  draw();
});

open(store.recall("open"));
