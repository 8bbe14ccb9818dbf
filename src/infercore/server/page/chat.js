// The chat view: which conversation is open, and what the user does with it.

import { drawComposer, focusPrompt, listen } from "./composer.js";
import { confirmed } from "./confirming.js";
import { drawMeter, growMeter, oldestToLeaveOut } from "./context.js";
import { button, byId, el, say, update } from "./dom.js";
import { exportChat } from "./exporting.js";
import * as live from "./live.js";
import { copy, drawGrowth, drawMessages } from "./messages.js";
import { drawPicker, modelFor } from "./models.js";
import { drawnNotice, noticeOf } from "./refusals.js";
import { scrollToEnd } from "./scrolling.js";
import { openSettings } from "./settings.js";
import * as store from "./store.js";
import { branched, reworded, switched, without } from "./versions.js";

const notices = new Map(); // by a draft's id, why the last request failed
let chat, expiry;

const draftId = () => store.draftIdOf(chat);
const draft = () => store.savedDraft(draftId());
const indexOf = (element) => Number(element.closest("article").dataset.index);

function open(id) {
  chat = live.liveChat(id) ?? store.savedChat(id) ?? store.newChat();
  store.remember("open", chat.id);
  byId("show-chats").setAttribute("aria-expanded", false);
  byId("messages").replaceChildren();
  drawChat();
  scrollToEnd();
}

export function drawChat() {
  const { edit } = draft();
  if (edit && chat.messages[edit.index]?.content !== edit.original) {
    store.addToDraft(draftId(), edit.text); // another tab has changed the message that was being edited
    store.changeDraft(draftId(), { edit: undefined });
  }
  const isLive = live.isLive(chat);
  drawMessages(chat.messages, isLive, draft().edit);
  drawComposer(draftId(), isLive);
  drawPicker(chat);
  drawMeter(isLive ? chat.messages.slice(0, -1) : chat.messages, modelFor(chat), live.tokensSoFar(chat.id));
  say(byId("refusal"), notices.has(draftId()) && drawnNotice(notices.get(draftId())));
  update(byId("chats"), store.savedChats().map(entry));
  byId("export").hidden = chat.messages.length === 0;
  clearTimeout(expiry);
  if (isLive) expiry = setTimeout(drawChat, live.HEARTBEAT_LASTS_MS); // its tab may have crashed
}

function entry(listed) {
  const title = store.titleOf(listed);
  return el(
    "li",
    { "data-key": listed.id },
    button("open", title, { class: "quiet title", "aria-current": listed.id === chat.id }),
    button("delete", "×", { "aria-label": `Delete: ${title}` }),
  );
}

/** Stores a chat with new messages. If that leaves it none, its draft goes to the next new chat. */
function commit(own, messages) {
  notices.delete(store.draftIdOf(own)); // it was about the messages as they were
  own.messages = messages;
  if (!messages.length) {
    store.addToDraft(store.draftIdOf(own), store.savedDraft(own.id).text);
    store.deleteChat(own.id);
  }
  store.saveChat(own);
  drawChat();
}

/**
 * Has the model answer, as a new version of the chat from `index` on, which begins with any `question`. If the server
 * refuses, the chat is as it was, `giveBack` returns what was typed to a draft, and `again` can repeat the attempt.
 */
async function ask(index, { question, giveBack, again }) {
  const [own, before, model] = [chat, chat.messages, modelFor(chat)];
  const added = [...(question ? [{ role: "user", content: question }] : []), live.emptyAnswer()];
  notices.delete(draftId());
  Object.assign(own, { messages: branched(before, index, added), updated: Date.now(), model: model?.name });
  const writing = live.write(own, model, () => {
    if (chat !== own) return;
    drawGrowth(own.messages);
    growMeter(model, live.tokensSoFar(own.id));
  });
  drawChat();
  scrollToEnd();
  const refusal = await writing;
  if (own.isDeleted) return;
  const [history, answer] = [own.messages.slice(0, -1), own.messages.at(-1)];
  const isInVain = !question && index < before.length && !answer.content && !answer.reasoning;
  commit(own, refusal || isInVain ? before : own.messages);
  update(byId("spoken"), answer.error ?? answer.content);
  const id = store.draftIdOf(own);
  if (refusal) {
    giveBack?.(id);
    drawChat();
    notices.set(id, { ...(await noticeOf(refusal, history, model)), history, again });
  } else if (isInVain && answer.error) {
    notices.set(id, { text: answer.error });
  }
  drawChat();
}

function send() {
  const { text } = draft();
  if (live.isLive(chat) || !text.trim()) return;
  store.changeDraft(draftId(), { text: "" });
  ask(chat.messages.length, { question: text, giveBack: (id) => store.addToDraft(id, text), again: send });
}

function saveEdit() {
  const { edit } = draft();
  if (live.isLive(chat) || !edit?.text.trim()) return;
  store.changeDraft(draftId(), { edit: undefined });
  if (chat.messages[edit.index].role === "user") {
    ask(edit.index, { question: edit.text, giveBack: (id) => store.changeDraft(id, { edit }), again: saveEdit });
  } else {
    commit(chat, reworded(chat.messages, edit.index, { role: "assistant", content: edit.text, remark: "Edited" }));
  }
}

function retry(index) {
  if (!live.isLive(chat)) ask(index, { again: () => retry(index) });
}

function leaveOut(count) {
  commit(chat, chat.messages.map((message, index) => ({ ...message, isCut: index === count - 1 || undefined })));
}

function forget(id) {
  if (live.liveChat(id)) {
    live.liveChat(id).isDeleted = true; // another tab that is answering it comes here too, when it sees it go
    live.stop(id);
  }
  store.deleteChat(id);
  if (id === chat.id) open(null);
  else drawChat();
}

const actions = {
  new: () => open(null),
  open: (pressed) => open(pressed.parentNode.dataset.key),
  delete: async ({ parentNode: { dataset } }) => (await confirmed("Delete this chat?")) && forget(dataset.key),
  settings: openSettings,
  export: (pressed) => exportChat(chat, pressed.dataset.extension),
  copy: (pressed) => copy(pressed, chat.messages[indexOf(pressed)].content),
  "copy-code": (pressed) => copy(pressed, pressed.closest(".code").querySelector("code").textContent),
  retry: (pressed) => retry(indexOf(pressed) + (chat.messages[indexOf(pressed)].role === "user")),
  earlier: (pressed) => commit(chat, switched(chat.messages, indexOf(pressed), -1)),
  later: (pressed) => commit(chat, switched(chat.messages, indexOf(pressed), 1)),
  "delete-message": async (pressed) => {
    const index = indexOf(pressed);
    const { content } = chat.messages[index];
    if (!(await confirmed("Delete this message?"))) return;
    if (chat.messages[index]?.content === content && !live.isLive(chat)) commit(chat, without(chat.messages, index));
  },
  edit: (pressed) => {
    const { content } = chat.messages[indexOf(pressed)];
    store.changeDraft(draftId(), { edit: { index: indexOf(pressed), original: content, text: content } });
    drawChat();
    byId("messages").querySelector("textarea").focus();
  },
  "save-edit": saveEdit,
  "cancel-edit": () => {
    store.changeDraft(draftId(), { edit: undefined });
    drawChat();
  },
  "leave-out": async () => {
    const [own, messages, { history, again }] = [chat, chat.messages, notices.get(draftId())];
    const count = await oldestToLeaveOut(history, modelFor(own)).catch(() => history.length - 1);
    if (chat !== own || chat.messages !== messages) return;
    leaveOut(count);
    again();
  },
  "put-back": () => leaveOut(0),
  "move-on": () => {
    const { text } = draft();
    notices.delete(draftId());
    store.changeDraft(draftId(), { text: "" });
    store.addToDraft("new", text);
    open(null);
  },
};
const BACK_TO_THE_BOX = ["new", "open", "retry", "save-edit", "cancel-edit", "leave-out", "move-on"];

byId("chat-view").addEventListener("click", ({ target }) => {
  if (target.getAttribute("aria-disabled") === "true") return;
  const { action } = target.dataset;
  actions[action]?.(target);
  if (BACK_TO_THE_BOX.includes(action)) focusPrompt();
});
byId("messages").addEventListener("input", ({ target }) => {
  store.changeDraft(draftId(), { edit: { ...draft().edit, text: target.value } });
});
byId("picker").addEventListener("change", ({ target: { value } }) => {
  store.remember("model", (chat.model = value));
  if (live.isLive(chat)) drawChat();
  else commit(chat, chat.messages);
});
byId("show-chats").addEventListener("click", ({ target }) => {
  target.setAttribute("aria-expanded", target.getAttribute("aria-expanded") !== "true");
});
byId("settings").addEventListener("close", drawChat);
addEventListener("storage", ({ key, newValue }) => {
  const id = store.chatIdOf(key);
  // The event may be late, and the chat stored again since, unless it was this tab that stored it.
  if (id && newValue === null && (live.liveChat(id) || !store.savedChat(id))) return forget(id);
  if (live.liveChat(id)) {
    live.fork(live.liveChat(id));
    store.remember("open", chat.id);
  } else if (id === chat.id) {
    chat = store.savedChat(id) ?? chat;
    notices.delete(id);
  }
  drawChat();
});

listen(send, () => live.stop(chat.id));
open(store.recall("open"));
