// Saves a chat as a file.

import { el } from "./dom.js";
import { savedSettings, titleOf } from "./store.js";

const URL_LASTS_MS = 60_000;

const WRITERS = {
  md: (chat, system) => {
    const sections = chat.messages.map(({ role, content, reasoning }) => [
      role === "user" ? "## You" : "## The model",
      reasoning?.trim().replace(/^/gm, "> "),
      content,
    ]);
    return `${[system && ["## System prompt", system], ...sections].flat().filter(Boolean).join("\n\n")}\n`;
  },
  json: ({ model, messages }, system) => JSON.stringify({ version: 1, model, system, messages }, null, 2),
};

/** Markdown has what is shown. JSON has every version too. */
export function exportChat(chat, extension) {
  const href = URL.createObjectURL(new Blob([WRITERS[extension](chat, savedSettings().system)]));
  const name = titleOf(chat).match(/[\p{L}\p{N}]+/gu)?.join("-").slice(0, 60) ?? "chat";
  el("a", { href, download: `${name}.${extension}` }).click();
  setTimeout(URL.revokeObjectURL, URL_LASTS_MS, href);
}
