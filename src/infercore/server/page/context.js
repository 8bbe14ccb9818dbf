// How much of the model's context a chat takes, and what to leave out when that is too much.

import { turns } from "./answering.js";
import { countTokens } from "./api.js";
import { byId, update } from "./dom.js";

let counted = { request: "", tokens: null };
let redraw = () => {};

/** `more` tokens have come since `history`. A model that is not loaded is not loaded for this. */
export function drawMeter(history, model, more) {
  const request = JSON.stringify([model, turns(history)]);
  if (request !== counted.request) {
    const own = (counted = { request, tokens: model?.state === "loaded" ? counted.tokens : null });
    const count = model?.state === "loaded" ? tokensIn(history, model) : Promise.resolve(null);
    count.catch(() => null).then((tokens) => {
      own.tokens = tokens;
      redraw();
    });
  }
  growMeter(model, more);
}

export function growMeter(model, more) {
  redraw = () => growMeter(model, more);
  const whole = model?.context_length;
  byId("context").hidden = !whole || counted.tokens === null;
  if (byId("context").hidden) return;
  const used = Math.min(counted.tokens + more, whole);
  byId("context").querySelector("meter").value = used / whole;
  update(byId("context").querySelector("span"), `${used.toLocaleString()} of ${whole.toLocaleString()} tokens`);
}

/** Returns how many messages to leave out for half the context to be free, or failing that all but the question. */
export async function oldestToLeaveOut(history, model) {
  const starts = [...history.keys()].filter((index) => history[index].role === "user");
  let [low, high] = [0, starts.length - 1];
  while (low < high) {
    const middle = (low + high) >> 1;
    if ((await tokensIn(history.slice(starts[middle]), model)) <= model.context_length / 2) high = middle;
    else low = middle + 1;
  }
  return starts[low];
}

export const fitsAlone = async (question, model) => (await tokensIn([question], model)) < model.context_length;

async function tokensIn(history, model) {
  const messages = turns(history);
  if (messages.every(({ role }) => role === "system")) return 0;
  return countTokens({ model: model.name, messages }).catch((error) => {
    if (error.code === "context_length_exceeded" || error.status === 413) return Infinity;
    throw error;
  });
}
