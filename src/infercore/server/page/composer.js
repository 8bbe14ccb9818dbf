// The box that a message is typed in. What it holds is the open chat's draft, which is stored as it changes.

import { byId, update } from "./dom.js";
import { changeDraft, savedDraft } from "./store.js";

const prompt = byId("prompt");
const isTouch = matchMedia("(pointer: coarse)"); // where the keyboard covers the page, and has no Shift+Enter
const isComposing = (event) => event.isComposing || event.keyCode === 229; // Safari ends a composition first
let draftId, isLive;

export function focusPrompt() {
  if (!isTouch.matches) prompt.focus();
}

export function drawComposer(id, isAnswering) {
  [draftId, isLive] = [id, isAnswering];
  update(byId("send"), isLive ? "Stop" : "Send");
  const { text } = savedDraft(id);
  if (prompt.value === text) return;
  prompt.value = text;
  fit();
}

export function listen(send, stop) {
  byId("send").addEventListener("click", ({ detail }) => {
    if (detail > 1) return; // the first click of the two has changed what the button does
    if (isLive) stop();
    else send();
  });
  prompt.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || isComposing(event) || isTouch.matches) return;
    event.preventDefault();
    send();
  });
  addEventListener("keydown", (event) => {
    const isInChat = !byId("chat-view").hidden && !document.querySelector("dialog[open]");
    if (event.key === "Escape" && isInChat && !isComposing(event)) stop();
  });
}

function fit() {
  prompt.style.height = "auto";
  if (prompt.scrollHeight) prompt.style.height = `${prompt.scrollHeight + 2}px`; // it has none while it is hidden
}

prompt.addEventListener("input", () => {
  changeDraft(draftId, { text: prompt.value });
  fit();
});
