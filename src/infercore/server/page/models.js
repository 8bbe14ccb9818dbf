// The choice of model.

import { fetchModels } from "./api.js";
import { byId, el, update } from "./dom.js";
import { recall } from "./store.js";

const picker = byId("picker");
let models = [];

/** Takes the server's models, and returns whether anything that a chat shows of them has changed. */
export function setModels(all) {
  const chatting = all.filter(({ task }) => task === "generate");
  const before = JSON.stringify(models);
  const isOneOfSeveral = chatting.length > 1;
  models = chatting.map(({ name, state, context_length }) => ({ name, state, context_length, isOneOfSeveral }));
  return JSON.stringify(models) !== before;
}

/** The chat's own if the server has it, or the one last chosen, or one that needs no loading. */
export function modelFor(chat) {
  const named = (wanted) => models.find(({ name }) => name === wanted);
  return named(chat.model) ?? named(recall("model")) ?? models.find(({ state }) => state === "loaded") ?? models[0];
}

export function drawPicker(chat) {
  const label = ({ name, state }) => (state === "loaded" ? name : `${name} (${state})`);
  update(picker, models.map((model) => el("option", { value: model.name }, label(model))));
  picker.value = modelFor(chat)?.name;
  picker.hidden = models.length === 0;
}

// Listing them makes the server look for models that have been pulled since. The next reading of its state has them.
picker.addEventListener("focus", () => fetchModels().catch(() => null));
addEventListener("focus", () => picker.hidden && fetchModels().catch(() => null));
