// Draws a conversation.

import { byId, el, update } from "./dom.js";
import { markdown } from "./markdown.js";

const NEAR_THE_END_PX = 60;
const COPIED_MS = 1500;

/** `live` is the message that is still growing, if there is one. */
export function drawMessages(messages, live) {
  byId("welcome").hidden = messages.length > 0;
  following(() => {
    const drawn = messages.map((each, index) => article(each, index, each === live, index === messages.length - 1));
    update(byId("messages"), drawn);
  });
}

/** Redraws only what has changed of the last answer. */
export function drawGrowth(message) {
  const last = byId("messages").lastChild;
  following(() => {
    last.querySelector("details").hidden = !message.reasoning;
    update(last.querySelector(".reasoning"), message.reasoning);
    update(last.querySelector(".answer"), markdown(message.content));
  });
}

export function scrollToEnd() {
  byId("scroller").scrollTop = byId("scroller").scrollHeight;
}

export async function copy(button, text) {
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    // Over plain HTTP from another machine, only the older way is allowed.
    const field = el("textarea", { class: "unseen" }, text);
    button.after(field);
    field.select();
    document.execCommand("copy");
    field.remove();
    button.focus();
  }
  update(button, "Copied");
  setTimeout(update, COPIED_MS, button, "Copy");
}

/** A reader who has scrolled back is left there. */
function following(change) {
  const { scrollHeight, scrollTop, clientHeight } = byId("scroller");
  change();
  if (scrollHeight - scrollTop - clientHeight < NEAR_THE_END_PX) scrollToEnd();
}

function article(message, index, isLive, isLast) {
  if (message.role === "user") return el("article", { class: "user", "aria-label": "You", dir: "auto" }, message.content);
  const button = (action, label) => el("button", { type: "button", class: "quiet", "data-action": action }, label);
  const thoughts = el("details", {}, el("summary", {}, "Reasoning"), el("div", { class: "reasoning" }, message.reasoning));
  thoughts.hidden = !message.reasoning;
  thoughts.open = byId("messages").children[index]?.querySelector("details")?.open ?? false;
  const buttons = [message.content && button("copy", "Copy"), isLast && button("retry", "Retry")];
  return el(
    "article",
    { class: "assistant", "aria-label": "The model", "aria-busy": isLive, "data-index": index },
    thoughts,
    el("div", { class: "answer", dir: "auto" }, markdown(message.content)),
    message.error && el("p", { class: "error" }, message.error),
    !isLive && el("footer", {}, el("span", { class: "remark" }, message.remark), buttons),
  );
}
