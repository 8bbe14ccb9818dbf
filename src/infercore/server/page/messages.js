// Draws a conversation.

import { button, byId, details, el, update } from "./dom.js";
import { showMarkdown } from "./markdown.js";
import { leftOutCount } from "./versions.js";

const COPIED_MS = 1500;
const kept = (key) => ({ class: key, "data-key": key, "data-keep": "", dir: "auto" });

/** With `isLive` the last message is still growing. `edit` is the draft of one that is being edited. */
export function drawMessages(messages, isLive, edit) {
  byId("welcome").hidden = messages.length > 0;
  const state = { isLive, edit, mayChange: !isLive && !edit, leftOut: leftOutCount(messages) };
  update(byId("messages"), messages.map((_, index) => article(messages, index, state)));
  for (let index = messages.length - 1; index >= 0; index--) {
    drawText(index, messages[index], isLive && index === messages.length - 1);
  }
  const editor = byId("messages").querySelector("textarea");
  if (editor && editor.value !== edit.text) editor.value = edit.text;
}

/** Redraws only the last answer. */
export function drawGrowth(messages) {
  const index = messages.length - 1;
  const element = byId("messages").children[index];
  update(element, [...article(messages, index, { isLive: true }).childNodes]);
  drawText(index, messages[index], true);
}

export async function copy(pressed, text) {
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    // Over plain HTTP from another machine, only the older way is allowed.
    const field = el("textarea", { class: "unseen" }, text);
    document.body.append(field);
    field.select();
    document.execCommand("copy");
    field.remove();
    pressed.focus();
  }
  pressed.dataset.keep = "";
  update(pressed, "Copied");
  setTimeout(() => {
    delete pressed.dataset.keep;
    update(pressed, "Copy");
  }, COPIED_MS);
}

function drawText(index, { content, reasoning = "" }, isGrowing) {
  const element = byId("messages").children[index];
  if (!element.querySelector(".answer")) return;
  showMarkdown(element.querySelector(".answer"), content, isGrowing);
  showMarkdown(element.querySelector(".reasoning"), reasoning, isGrowing);
}

function article(messages, index, { isLive, edit, mayChange, leftOut }) {
  const message = messages[index];
  const isGrowing = isLive && index === messages.length - 1;
  const isUser = message.role === "user";
  const attributes = {
    class: index < leftOut ? `${message.role} left-out` : message.role,
    "aria-label": isUser ? "You" : "The model",
    "aria-busy": isGrowing,
    "data-index": index,
  };
  if (edit?.index === index) return el("article", { ...attributes, "data-key": "editor" }, editor(isUser, isLive));
  const text = isUser ? el("div", { class: "said", dir: "auto" }, message.content) : answer(message, isGrowing);
  return el(
    "article",
    { ...attributes, "data-key": message.role },
    text,
    !isGrowing && footer(messages, index, mayChange),
    index === leftOut - 1 &&
      el("p", { class: "cut" }, "The model no longer sees the messages above.", mayChange && button("put-back", "Undo")),
  );
}

function answer({ content, reasoning, error }, isGrowing) {
  const summary = el("summary", {}, isGrowing && !content ? "Reasoning…" : "Reasoning");
  const thoughts = details(!content, {}, summary, el("div", kept("reasoning")));
  thoughts.hidden = !reasoning;
  return [thoughts, el("div", kept("answer")), error && el("p", { class: "error" }, error)];
}

function footer(messages, index, mayChange) {
  const { role, content, remark, others, rank } = messages[index];
  const step = (action, label, sign, isEnd) =>
    button(action, sign, { "aria-label": label, "aria-disabled": isEnd || !mayChange });
  const mayRetry = role === "user" ? index === messages.length - 1 : messages[index - 1]?.role === "user";
  return el(
    "footer",
    {},
    others && el(
      "span",
      { class: "versions" },
      step("earlier", "Earlier version", "‹", rank === 0),
      `${rank + 1} of ${others.length + 1}`,
      step("later", "Later version", "›", rank === others.length),
    ),
    remark && el("span", { class: "remark" }, remark),
    content && button("copy", "Copy"),
    mayChange && [button("edit", "Edit"), button("delete-message", "Delete"), mayRetry && button("retry", "Retry")],
  );
}

function editor(isUser, isLive) {
  return [
    el("textarea", { ...kept("editor"), rows: 5, "aria-label": "Edited text" }),
    el(
      "div",
      { class: "buttons" },
      button("cancel-edit", "Cancel", { class: "" }),
      button("save-edit", isUser ? "Save and answer" : "Save", { class: "primary", "aria-disabled": isLive }),
    ),
  ];
}
