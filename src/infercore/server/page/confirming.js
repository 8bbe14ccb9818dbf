// Asks before something is deleted. The browser's own `confirm` would keep this tab from seeing what others change.

import { byId, update } from "./dom.js";

const dialog = byId("confirm");

export function confirmed(question) {
  update(dialog.querySelector("h2"), question);
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue === "yes")));
}

dialog.addEventListener("click", ({ target }) => target.matches("button") && dialog.close(target.value));
